//! A pickle machine that builds plain data. It recognises the few constructors that tensors are saved with, and
//! refuses any other.
//!
//! Containers live in an arena and refer to each other by index, so neither building nor dropping them recurses.

use super::{number, take};
use crate::quant::DType;
use crate::{Result, bail, ensure, err};
use std::collections::{HashMap, HashSet};

/// Each instruction allocates a bounded amount, so this bounds memory too. A tensor takes about 30.
const MAX_INSTRUCTIONS: usize = 1 << 21;
const MAX_TENSORS: usize = 1 << 16;
const MAX_DIMENSIONS: usize = 8;
const MAX_NAME_BYTES: usize = 512;

/// A flat run of elements that tensors are views of.
#[derive(Clone, Copy)]
pub struct Storage<'a> {
    pub key: &'a [u8],
    /// `None` for the one-byte types that masks have.
    pub dtype: Option<DType>,
}

impl Storage<'_> {
    pub fn width(&self) -> usize {
        self.dtype.map_or(1, DType::block_bytes)
    }
}

/// A tensor as the pickle describes it, in elements. Not yet checked against its storage.
pub struct View<'a> {
    pub storage: Storage<'a>,
    pub offset: usize,
    pub shape: Vec<usize>,
    pub strides: Vec<usize>,
}

#[derive(Clone, Copy)]
enum Global {
    OrderedDict,
    RebuildTensor,
    RebuildParameter,
    StorageClass(Option<DType>),
}

#[derive(Clone, Copy, Default)]
enum Value<'a> {
    /// None, a boolean, a float or a huge integer: nothing that locates a tensor.
    #[default]
    Other,
    Int(i64),
    Text(&'a [u8]),
    Global(Global),
    Storage(Storage<'a>),
    /// A tuple or a list.
    Sequence(usize),
    /// Its container holds keys and values in turn.
    Dict(usize),
    Tensor(usize),
}

#[derive(Default)]
pub struct Pickle<'a> {
    root: Value<'a>,
    containers: Vec<Vec<Value<'a>>>,
    views: Vec<View<'a>>,
}

impl<'a> Pickle<'a> {
    /// Reads one pickle off the front of `input`.
    pub fn parse(input: &mut &'a [u8]) -> Result<Self> {
        let mut machine = Machine::default();
        for _ in 0..MAX_INSTRUCTIONS {
            match take(input, 1)?[0] {
                op::STOP => return Ok(Self { root: machine.pop()?, ..machine.built }),
                opcode => machine.step(opcode, input)?,
            }
        }
        bail!("the pickle has more than {MAX_INSTRUCTIONS} instructions")
    }

    /// Every tensor that is the root or lies in dictionaries under it, with its dotted name.
    pub fn tensors(&self) -> Result<Vec<(String, &View<'a>)>> {
        let (mut found, mut visited) = (Vec::new(), HashSet::new());
        let mut pending = vec![(String::new(), self.root)];
        while let Some((name, value)) = pending.pop() {
            match value {
                Value::Tensor(view) => found.push((name, &self.views[view])),
                Value::Dict(container) if visited.insert(container) => {
                    for &[key, value] in self.containers[container].as_chunks().0.iter().rev() {
                        let key = match (key, value) {
                            (Value::Text(key), Value::Dict(_) | Value::Tensor(_)) => key,
                            _ => continue,
                        };
                        ensure!(name.len() + key.len() < MAX_NAME_BYTES, "a tensor's name is too long");
                        ensure!(found.len() + pending.len() < MAX_TENSORS, "more than {MAX_TENSORS} tensors");
                        let dot = if name.is_empty() { "" } else { "." };
                        pending.push((format!("{name}{dot}{}", String::from_utf8_lossy(key)), value));
                    }
                }
                _ => {}
            }
        }
        Ok(found)
    }

    pub fn storages(&self) -> impl Iterator<Item = Storage<'a>> {
        self.views.iter().map(|view| view.storage)
    }

    /// The root as a list of strings.
    pub fn strings(&self) -> Result<Vec<&'a [u8]>> {
        let text = |value: &Value<'a>| if let Value::Text(text) = *value { Ok(text) } else { Err(malformed()) };
        self.items(self.root)?.iter().map(text).collect()
    }

    fn items(&self, value: Value<'a>) -> Result<&[Value<'a>]> {
        if let Value::Sequence(container) = value { Ok(&self.containers[container]) } else { Err(malformed()) }
    }

    fn dimensions(&self, value: Value<'a>) -> Result<Vec<usize>> {
        let items = self.items(value)?;
        ensure!(items.len() <= MAX_DIMENSIONS, "a tensor has more than {MAX_DIMENSIONS} dimensions");
        items.iter().copied().map(size).collect()
    }

    fn add_container(&mut self, items: Vec<Value<'a>>) -> usize {
        self.containers.push(items);
        self.containers.len() - 1
    }

    /// What calling `function` would describe.
    fn construct(&mut self, function: Value<'a>, arguments: Value<'a>) -> Result<Value<'a>> {
        let Value::Global(function) = function else { return Err(malformed()) };
        match (function, self.items(arguments)?) {
            (Global::OrderedDict, []) => Ok(Value::Dict(self.add_container(Vec::new()))),
            (Global::RebuildParameter, &[tensor @ Value::Tensor(_), ..]) => Ok(tensor),
            (Global::RebuildTensor, &[Value::Storage(storage), offset, shape, strides, ..]) => {
                let (shape, strides) = (self.dimensions(shape)?, self.dimensions(strides)?);
                ensure!(shape.len() == strides.len(), "a tensor's shape and strides differ in length");
                self.views.push(View { storage, offset: size(offset)?, shape, strides });
                Ok(Value::Tensor(self.views.len() - 1))
            }
            _ => Err(malformed()),
        }
    }

    fn storage(&self, id: Value<'a>) -> Result<Value<'a>> {
        match *self.items(id)? {
            [Value::Text(b"storage"), Value::Global(Global::StorageClass(dtype)), Value::Text(key), _, _]
            | [
                Value::Text(b"storage"),
                Value::Global(Global::StorageClass(dtype)),
                Value::Text(key),
                _,
                _,
                Value::Other,
            ] if key.len() < MAX_NAME_BYTES => Ok(Value::Storage(Storage { key, dtype })),
            _ => Err(malformed()),
        }
    }
}

/// The opcodes, named as in Python's `pickletools`.
mod op {
    pub const MARK: u8 = b'(';
    pub const EMPTY_TUPLE: u8 = b')';
    pub const STOP: u8 = b'.';
    pub const BINFLOAT: u8 = b'G';
    pub const BININT: u8 = b'J';
    pub const BININT1: u8 = b'K';
    pub const BININT2: u8 = b'M';
    pub const NONE: u8 = b'N';
    pub const BINPERSID: u8 = b'Q';
    pub const REDUCE: u8 = b'R';
    pub const BINSTRING: u8 = b'T';
    pub const SHORT_BINSTRING: u8 = b'U';
    pub const BINUNICODE: u8 = b'X';
    pub const EMPTY_LIST: u8 = b']';
    pub const APPEND: u8 = b'a';
    pub const BUILD: u8 = b'b';
    pub const GLOBAL: u8 = b'c';
    pub const APPENDS: u8 = b'e';
    pub const BINGET: u8 = b'h';
    pub const LONG_BINGET: u8 = b'j';
    pub const BINPUT: u8 = b'q';
    pub const LONG_BINPUT: u8 = b'r';
    pub const SETITEM: u8 = b's';
    pub const TUPLE: u8 = b't';
    pub const SETITEMS: u8 = b'u';
    pub const EMPTY_DICT: u8 = b'}';
    pub const PROTO: u8 = 0x80;
    pub const TUPLE1: u8 = 0x85;
    pub const TUPLE3: u8 = 0x87;
    pub const NEWTRUE: u8 = 0x88;
    pub const NEWFALSE: u8 = 0x89;
    pub const LONG1: u8 = 0x8a;
    pub const SHORT_BINUNICODE: u8 = 0x8c;
    pub const STACK_GLOBAL: u8 = 0x93;
    pub const MEMOIZE: u8 = 0x94;
    pub const FRAME: u8 = 0x95;
}

#[derive(Default)]
struct Machine<'a> {
    stack: Vec<Value<'a>>,
    marks: Vec<usize>,
    memo: HashMap<usize, Value<'a>>,
    built: Pickle<'a>,
}

impl<'a> Machine<'a> {
    fn step(&mut self, opcode: u8, input: &mut &'a [u8]) -> Result<()> {
        match opcode {
            op::PROTO => drop(take(input, 1)?),
            op::FRAME => drop(take(input, 8)?),
            op::MARK => self.marks.push(self.stack.len()),
            // An object's attributes, such as a state dict's `_metadata`, hold no weights.
            op::BUILD => drop(self.pop()?),
            op::BINPUT => self.remember(number(input, 1)?)?,
            op::LONG_BINPUT => self.remember(number(input, 4)?)?,
            op::MEMOIZE => self.remember(self.memo.len())?,
            op::APPEND | op::APPENDS | op::SETITEM | op::SETITEMS => {
                let items = match opcode {
                    op::APPEND => self.pop_last(1)?,
                    op::SETITEM => self.pop_last(2)?,
                    _ => self.pop_marked()?,
                };
                let container = match (opcode, self.stack.last()) {
                    (op::APPEND | op::APPENDS, Some(&Value::Sequence(container))) => container,
                    (op::SETITEM | op::SETITEMS, Some(&Value::Dict(container))) if items.len() % 2 == 0 => container,
                    _ => return Err(malformed()),
                };
                self.built.containers[container].extend(items);
            }
            _ => {
                let value = self.produce(opcode, input)?;
                self.stack.push(value);
            }
        }
        Ok(())
    }

    /// The instructions that push one value.
    fn produce(&mut self, opcode: u8, input: &mut &'a [u8]) -> Result<Value<'a>> {
        Ok(match opcode {
            op::NONE | op::NEWTRUE | op::NEWFALSE => Value::Other,
            op::BINFLOAT => take(input, 8).map(|_| Value::Other)?,
            op::BININT1 => Value::Int(number(input, 1)? as i64),
            op::BININT2 => Value::Int(number(input, 2)? as i64),
            op::BININT => signed(take(input, 4)?),
            op::LONG1 => signed(counted(input, 1)?),
            op::SHORT_BINUNICODE | op::SHORT_BINSTRING => Value::Text(counted(input, 1)?),
            op::BINUNICODE | op::BINSTRING => Value::Text(counted(input, 4)?),
            op::BINGET => self.recall(number(input, 1)?)?,
            op::LONG_BINGET => self.recall(number(input, 4)?)?,
            op::EMPTY_DICT => Value::Dict(self.built.add_container(Vec::new())),
            op::EMPTY_TUPLE | op::EMPTY_LIST => Value::Sequence(self.built.add_container(Vec::new())),
            op::TUPLE | op::TUPLE1..=op::TUPLE3 => {
                let items = match opcode {
                    op::TUPLE => self.pop_marked()?,
                    _ => self.pop_last(usize::from(opcode - op::TUPLE1) + 1)?,
                };
                Value::Sequence(self.built.add_container(items))
            }
            op::GLOBAL => global(line(input)?, line(input)?)?,
            op::STACK_GLOBAL => match (self.pop()?, self.pop()?) {
                (Value::Text(name), Value::Text(module)) => global(module, name)?,
                _ => return Err(malformed()),
            },
            op::REDUCE => {
                let (arguments, function) = (self.pop()?, self.pop()?);
                self.built.construct(function, arguments)?
            }
            op::BINPERSID => {
                let id = self.pop()?;
                self.built.storage(id)?
            }
            _ => bail!("the pickle has instruction {opcode:#04x}, which saved tensors do not use"),
        })
    }

    fn pop(&mut self) -> Result<Value<'a>> {
        self.stack.pop().ok_or_else(malformed)
    }

    fn pop_last(&mut self, count: usize) -> Result<Vec<Value<'a>>> {
        let start = self.stack.len().checked_sub(count).ok_or_else(malformed)?;
        Ok(self.stack.drain(start..).collect())
    }

    fn pop_marked(&mut self) -> Result<Vec<Value<'a>>> {
        let count = self.marks.pop().and_then(|mark| self.stack.len().checked_sub(mark));
        self.pop_last(count.ok_or_else(malformed)?)
    }

    fn remember(&mut self, key: usize) -> Result<()> {
        self.memo.insert(key, *self.stack.last().ok_or_else(malformed)?);
        Ok(())
    }

    fn recall(&self, key: usize) -> Result<Value<'a>> {
        self.memo.get(&key).copied().ok_or_else(malformed)
    }
}

fn global<'a>(module: &[u8], name: &[u8]) -> Result<Value<'a>> {
    Ok(Value::Global(match (module, name) {
        (b"collections", b"OrderedDict") => Global::OrderedDict,
        (b"torch._utils", b"_rebuild_tensor" | b"_rebuild_tensor_v2") => Global::RebuildTensor,
        (b"torch._utils", b"_rebuild_parameter") => Global::RebuildParameter,
        (b"torch", b"HalfStorage") => Global::StorageClass(Some(DType::F16)),
        (b"torch", b"BFloat16Storage") => Global::StorageClass(Some(DType::BF16)),
        (b"torch", b"FloatStorage") => Global::StorageClass(Some(DType::F32)),
        (b"torch", b"DoubleStorage") => Global::StorageClass(Some(DType::F64)),
        (b"torch", b"CharStorage") => Global::StorageClass(Some(DType::I8)),
        (b"torch", b"ShortStorage") => Global::StorageClass(Some(DType::I16)),
        (b"torch", b"IntStorage") => Global::StorageClass(Some(DType::I32)),
        (b"torch", b"LongStorage") => Global::StorageClass(Some(DType::I64)),
        (b"torch", b"BoolStorage" | b"ByteStorage") => Global::StorageClass(None),
        _ => {
            let shown = |text: &[u8]| text[..text.len().min(60)].escape_ascii().to_string();
            bail!("the pickle refers to {}.{}; only plain tensors are read", shown(module), shown(name))
        }
    }))
}

fn malformed() -> crate::Error {
    err!("the pickle is malformed")
}

fn size(value: Value<'_>) -> Result<usize> {
    let Value::Int(value) = value else { return Err(malformed()) };
    usize::try_from(value).map_err(|_| err!("a tensor has a size, stride or offset of {value}"))
}

/// A little-endian integer in two's complement.
fn signed<'a>(bytes: &[u8]) -> Value<'a> {
    if bytes.len() > 8 {
        return Value::Other;
    }
    let sign = if bytes.last().is_some_and(|&top| top >= 0x80) { -1 } else { 0 };
    Value::Int(bytes.iter().rev().fold(sign, |value, &byte| value << 8 | i64::from(byte)))
}

/// Bytes that follow their own length.
fn counted<'a>(input: &mut &'a [u8], width: usize) -> Result<&'a [u8]> {
    let len = number(input, width)?;
    take(input, len)
}

fn line<'a>(input: &mut &'a [u8]) -> Result<&'a [u8]> {
    let len = input.iter().position(|&byte| byte == b'\n').unwrap_or(input.len());
    Ok(&take(input, len + 1)?[..len])
}
