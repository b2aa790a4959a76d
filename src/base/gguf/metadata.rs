//! Keys and values in file order, with typed look-ups.

use super::{Array, Value};
use crate::{Result, ensure, err};
use std::collections::HashMap;

/// Each typed getter gives `Ok(None)` for a missing key, and an error that names the key for a wrong type.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Metadata {
    entries: Vec<(String, Value)>,
    positions: HashMap<String, usize>,
    /// The positions of the values that are not arrays, in order.
    scalars: Vec<usize>,
}

impl Metadata {
    /// Adds a key, or replaces its value in place and returns the old one.
    pub fn set(&mut self, key: &str, value: impl Into<Value>) -> Option<Value> {
        let value = value.into();
        if let Some(&position) = self.positions.get(key) {
            let was_scalar = is_scalar(&self.entries[position].1);
            let old = std::mem::replace(&mut self.entries[position].1, value);
            if was_scalar != is_scalar(&self.entries[position].1) {
                self.index();
            }
            return Some(old);
        }
        self.positions.insert(key.to_owned(), self.entries.len());
        self.scalars.extend(is_scalar(&value).then_some(self.entries.len()));
        self.entries.push((key.to_owned(), value));
        None
    }

    pub fn retain(&mut self, mut keep: impl FnMut(&str) -> bool) {
        self.entries.retain(|(key, _)| keep(key));
        self.index();
    }

    fn index(&mut self) {
        self.positions = self.entries.iter().enumerate().map(|(position, (key, _))| (key.clone(), position)).collect();
        self.scalars = (0..self.entries.len()).filter(|&position| is_scalar(&self.entries[position].1)).collect();
    }

    /// A copy for one file made of all the parts of a split model.
    pub fn unsplit(&self) -> Result<Self> {
        let mut copy = Self::default();
        for (key, value) in self.iter().filter(|(key, _)| !key.starts_with("split.")) {
            copy.set(key, value.try_clone()?);
        }
        Ok(copy)
    }

    /// How many values are not arrays.
    pub fn scalar_count(&self) -> usize {
        self.scalars.len()
    }

    /// One of the entries that are not arrays.
    pub fn scalar(&self, index: usize) -> Option<(&str, &Value)> {
        let (key, value) = &self.entries[*self.scalars.get(index)?];
        Some((key, value))
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&str, &Value)> {
        self.entries.iter().map(|(key, value)| (key.as_str(), value))
    }

    pub fn get(&self, key: &str) -> Option<&Value> {
        self.positions.get(key).map(|&position| &self.entries[position].1)
    }

    fn typed<'a, T>(
        &'a self,
        key: &str,
        what: &str,
        convert: impl FnOnce(&'a Value) -> Option<T>,
    ) -> Result<Option<T>> {
        let Some(value) = self.get(key) else { return Ok(None) };
        convert(value).map(Some).ok_or_else(|| err!("key {key} should be {what}, but is {value:.60}"))
    }

    /// An integer of any stored width that fits `T`.
    pub fn int<T: TryFrom<i128>>(&self, key: &str) -> Result<Option<T>> {
        self.typed(key, "an integer in range", |value| value.as_int()?.try_into().ok())
    }

    pub fn float(&self, key: &str) -> Result<Option<f32>> {
        self.typed(key, "a number", Value::as_f32)
    }

    pub fn flag(&self, key: &str) -> Result<Option<bool>> {
        self.typed(key, "true or false", |value| if let Value::Bool(flag) = value { Some(*flag) } else { None })
    }

    pub fn bytes(&self, key: &str) -> Result<Option<&[u8]>> {
        self.typed(key, "a string", |value| if let Value::String(text) = value { Some(&text[..]) } else { None })
    }

    pub fn text(&self, key: &str) -> Result<Option<&str>> {
        self.bytes(key)?.map(|bytes| str::from_utf8(bytes).map_err(|_| err!("key {key} is not UTF-8"))).transpose()
    }

    pub fn array(&self, key: &str) -> Result<Option<&Array>> {
        self.typed(key, "an array", |value| if let Value::Array(array) = value { Some(array) } else { None })
    }

    pub fn strings(&self, key: &str) -> Result<Option<impl ExactSizeIterator<Item = &[u8]> + Clone>> {
        self.array(key)?.map(|array| array.strings().ok_or_else(|| err!("key {key} should hold strings"))).transpose()
    }

    pub fn ints<T: TryFrom<i128>>(&self, key: &str) -> Result<Option<Vec<T>>> {
        self.elements(key, "integers in range", |value| value.as_int()?.try_into().ok())
    }

    pub fn floats(&self, key: &str) -> Result<Option<Vec<f32>>> {
        self.elements(key, "numbers", Value::as_f32)
    }

    fn elements<T>(&self, key: &str, what: &str, convert: impl Fn(&Value) -> Option<T>) -> Result<Option<Vec<T>>> {
        let Some(array) = self.array(key)? else { return Ok(None) };
        ensure!(array.string(0).is_none(), "key {key} should hold {what}, but holds strings");
        let mut elements = Vec::new();
        elements.try_reserve_exact(array.len())?;
        for value in array.values() {
            elements.push(convert(&value).ok_or_else(|| err!("key {key} should hold {what}, but holds {value:.60}"))?);
        }
        Ok(Some(elements))
    }
}

fn is_scalar(value: &Value) -> bool {
    !matches!(value, Value::Array(_))
}
