//! Metadata values.

use crate::Result;
use crate::sys::try_copied;
use std::fmt;
use std::io::{self, Write};

/// A value's type, numbered as in the file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ValueType {
    U8,
    I8,
    U16,
    I16,
    U32,
    I32,
    F32,
    Bool,
    String,
    Array,
    U64,
    I64,
    F64,
}

impl ValueType {
    pub(super) fn from_id(id: u32) -> Option<Self> {
        use ValueType::*;
        [U8, I8, U16, I16, U32, I32, F32, Bool, String, Array, U64, I64, F64].get(id as usize).copied()
    }

    /// Bytes in a value of fixed size.
    pub(super) fn size(self) -> Option<usize> {
        match self {
            Self::U8 | Self::I8 | Self::Bool => Some(1),
            Self::U16 | Self::I16 => Some(2),
            Self::U32 | Self::I32 | Self::F32 => Some(4),
            Self::U64 | Self::I64 | Self::F64 => Some(8),
            Self::String | Self::Array => None,
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Value {
    U8(u8),
    I8(i8),
    U16(u16),
    I16(i16),
    U32(u32),
    I32(i32),
    U64(u64),
    I64(i64),
    F32(f32),
    F64(f64),
    Bool(bool),
    /// Not always UTF-8.
    String(Vec<u8>),
    Array(Array),
}

macro_rules! numbers {
    ($($variant:ident $type:ty),+) => {
        $(impl From<$type> for Value {
            fn from(number: $type) -> Self {
                Self::$variant(number)
            }
        }

        impl FromIterator<$type> for Array {
            fn from_iter<I: IntoIterator<Item = $type>>(numbers: I) -> Self {
                let data = numbers.into_iter().flat_map(<$type>::to_le_bytes).collect();
                Self { element: ValueType::$variant, data, ends: Vec::new() }
            }
        })+

        impl Value {
            pub fn value_type(&self) -> ValueType {
                match self {
                    $(Self::$variant(_) => ValueType::$variant,)+
                    Self::Bool(_) => ValueType::Bool,
                    Self::String(_) => ValueType::String,
                    Self::Array(_) => ValueType::Array,
                }
            }

            /// Decodes anything but an array from its bytes.
            pub(super) fn decode(kind: ValueType, bytes: &[u8]) -> Option<Self> {
                Some(match kind {
                    $(ValueType::$variant => Self::$variant(<$type>::from_le_bytes(bytes.try_into().ok()?)),)+
                    ValueType::Bool => Self::Bool(*bytes.first()? != 0),
                    ValueType::String => Self::String(bytes.to_vec()),
                    ValueType::Array => return None,
                })
            }

            pub(super) fn encode(&self, out: &mut impl Write) -> io::Result<()> {
                match self {
                    $(Self::$variant(number) => out.write_all(&number.to_le_bytes()),)+
                    Self::Bool(flag) => out.write_all(&[u8::from(*flag)]),
                    Self::String(text) => encode_string(text, out),
                    Self::Array(array) => array.encode(out),
                }
            }
        }

        impl fmt::Display for Value {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                match self {
                    $(Self::$variant(number) => number.fmt(f),)+
                    Self::Bool(flag) => flag.fmt(f),
                    Self::String(text) => {
                        let shown = f.precision().map_or(text.len(), |characters| text.len().min(4 * characters));
                        String::from_utf8_lossy(&text[..shown]).fmt(f)
                    }
                    Self::Array(array) => write!(f, "[{:?}; {}]", array.element, array.len()),
                }
            }
        }
    };
}

numbers!(U8 u8, I8 i8, U16 u16, I16 i16, U32 u32, I32 i32, U64 u64, I64 i64, F32 f32, F64 f64);

pub(super) fn encode_string(text: &[u8], out: &mut impl Write) -> io::Result<()> {
    out.write_all(&(text.len() as u64).to_le_bytes())?;
    out.write_all(text)
}

impl Value {
    pub(super) fn try_clone(&self) -> Result<Self> {
        Ok(match self {
            Self::String(text) => Self::String(try_copied(text)?),
            Self::Array(Array { element, data, ends }) => {
                Self::Array(Array { element: *element, data: try_copied(data)?, ends: try_copied(ends)? })
            }
            scalar => scalar.clone(),
        })
    }

    /// Any integer, whatever its width.
    pub fn as_int(&self) -> Option<i128> {
        Some(match *self {
            Self::U8(n) => n.into(),
            Self::I8(n) => n.into(),
            Self::U16(n) => n.into(),
            Self::I16(n) => n.into(),
            Self::U32(n) => n.into(),
            Self::I32(n) => n.into(),
            Self::U64(n) => n.into(),
            Self::I64(n) => n.into(),
            _ => return None,
        })
    }

    /// Any number.
    pub fn as_f32(&self) -> Option<f32> {
        match *self {
            Self::F32(x) => Some(x),
            Self::F64(x) => Some(x as f32),
            _ => self.as_int().map(|n| n as f32),
        }
    }
}

impl From<bool> for Value {
    fn from(flag: bool) -> Self {
        Self::Bool(flag)
    }
}

impl From<&str> for Value {
    fn from(text: &str) -> Self {
        Self::String(text.into())
    }
}

impl From<Array> for Value {
    fn from(array: Array) -> Self {
        Self::Array(array)
    }
}

/// An array of numbers or strings, stored as compactly as in the file. Collect numbers to make one.
#[derive(Clone, Debug, PartialEq)]
pub struct Array {
    pub(super) element: ValueType,
    /// Little-endian numbers, or all the strings joined.
    pub(super) data: Vec<u8>,
    /// Where each string ends in `data`.
    pub(super) ends: Vec<usize>,
}

impl Array {
    pub fn of_strings<S: AsRef<[u8]>>(strings: impl IntoIterator<Item = S>) -> Self {
        let mut array = Self { element: ValueType::String, data: Vec::new(), ends: Vec::new() };
        for text in strings {
            array.data.extend(text.as_ref());
            array.ends.push(array.data.len());
        }
        array
    }

    pub fn element_type(&self) -> ValueType {
        self.element
    }

    pub fn len(&self) -> usize {
        self.element.size().map_or(self.ends.len(), |size| self.data.len() / size)
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The little-endian bytes of an array of numbers.
    pub fn bytes(&self) -> &[u8] {
        &self.data
    }

    /// The elements, if they are strings.
    pub fn strings(&self) -> Option<impl ExactSizeIterator<Item = &[u8]> + Clone> {
        (self.element == ValueType::String).then(|| (0..self.len()).map(|index| self.element_bytes(index)))
    }

    /// One element, if they are strings.
    pub fn string(&self, index: usize) -> Option<&[u8]> {
        (index < self.ends.len()).then(|| self.element_bytes(index))
    }

    pub fn values(&self) -> impl Iterator<Item = Value> {
        (0..self.len()).filter_map(|index| Value::decode(self.element, self.element_bytes(index)))
    }

    fn element_bytes(&self, index: usize) -> &[u8] {
        match self.element.size() {
            Some(size) => &self.data[index * size..][..size],
            None => &self.data[index.checked_sub(1).map_or(0, |before| self.ends[before])..self.ends[index]],
        }
    }

    fn encode(&self, out: &mut impl Write) -> io::Result<()> {
        out.write_all(&(self.element as u32).to_le_bytes())?;
        out.write_all(&(self.len() as u64).to_le_bytes())?;
        match self.strings() {
            Some(mut strings) => strings.try_for_each(|text| encode_string(text, out)),
            None => out.write_all(&self.data),
        }
    }
}
