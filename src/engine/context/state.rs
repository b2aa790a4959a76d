//! Saving and restoring what a context remembers. `docs/state.md` describes the format.

use super::Context;
use crate::batch::{MAX_SEQUENCES, SeqSet};
use crate::exec::state_lens;
use crate::memory::Cells;
use crate::model::Spec;
use crate::model::spec::Region;
use crate::{Pos, Token};
use hearth_base::sys::{AtomicFile, Mapping, try_resize};
use hearth_base::{During, Result, bail, ensure, err};
use std::io::Write;
use std::path::Path;

const STATE_MAGIC: [u8; 4] = *b"HRTS";
const FILE_MAGIC: [u8; 4] = *b"HRTF";
const VERSION: u32 = 1;
/// The start of a state, from which [`Context::state_len`] can tell its size: magic, version and length.
pub const STATE_HEADER_BYTES: usize = 4 + 4 + 8;
/// The header, the kind, the layout, and the three counts.
const FIXED_BYTES: usize = STATE_HEADER_BYTES + 4 + 8 + 3 * 4;
/// A position and a set of sequences.
const CELL_BYTES: usize = 4 + MAX_SEQUENCES / 8;
const REGIONS: [Region; 2] = [Region::Sequences, Region::Encoded];

/// What a state covers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StateScope {
    Context,
    /// One sequence, which may be restored under another number.
    Sequence(usize),
    /// Only what removing a sequence's latest tokens cannot bring back. Restore it, then remove those tokens.
    Checkpoint(usize),
}

impl StateScope {
    fn kind(self) -> (u32, &'static str) {
        match self {
            Self::Context => (0, "a whole context"),
            Self::Sequence(_) => (1, "a sequence"),
            Self::Checkpoint(_) => (2, "a checkpoint"),
        }
    }

    fn seq(self) -> Option<usize> {
        if let Self::Sequence(seq) | Self::Checkpoint(seq) = self { Some(seq) } else { None }
    }
}

/// A parsed region: each cell's position and owners, then every cache's rows.
struct SavedCells<'a> {
    cells: Vec<(Pos, SeqSet)>,
    rows: Vec<&'a [u8]>,
}

impl Context {
    /// Where nothing but the cells is remembered and no window hides any, a checkpoint is the whole sequence.
    fn effective(&self, scope: StateScope) -> Result<StateScope> {
        scope.seq().map_or(Ok(()), |seq| self.check_sequence(seq))?;
        let plain = self.memory.recurrent.is_none() && self.model.runnable()?.window.is_none();
        Ok(if let (StateScope::Checkpoint(seq), true) = (scope, plain) { StateScope::Sequence(seq) } else { scope })
    }

    fn cells(&self, region: Region) -> &Cells {
        if region == Region::Sequences { &self.memory.cells } else { &self.memory.encoded }
    }

    fn saved_cells(&self, region: Region, scope: StateScope) -> Vec<usize> {
        match scope {
            StateScope::Context => self.cells(region).all().collect(),
            StateScope::Sequence(seq) => self.cells(region).of(seq).collect(),
            StateScope::Checkpoint(_) => Vec::new(),
        }
    }

    fn saved_states(&self, scope: StateScope) -> Vec<(usize, Pos)> {
        let seqs = scope.seq().map_or(0..MAX_SEQUENCES, |seq| seq..seq + 1);
        seqs.filter_map(|seq| Some((seq, self.memory.recurrent_at(seq)?))).collect()
    }

    /// The index and the bytes per cell of each of a region's caches.
    fn caches(&self, spec: &Spec, region: Region) -> Vec<(usize, usize)> {
        let caches = spec.caches.iter().enumerate().filter(|(_, cache)| cache.region == region);
        caches.map(|(index, cache)| (index, self.capacity.row_bytes(cache))).collect()
    }

    /// A hash (FNV-1a) of all that decides what the saved bytes mean.
    fn layout(&self, spec: &Spec) -> u64 {
        let caches = spec.caches.iter().filter(|cache| REGIONS.contains(&cache.region)).flat_map(|cache| {
            let shape = self.capacity.kv_shape(cache);
            [
                shape.kv_heads,
                shape.key_dim,
                shape.value_dim,
                shape.key_type.id() as usize,
                shape.value_type.id() as usize,
            ]
        });
        let sizes = caches.chain(state_lens(spec)).flat_map(|size| (size as u64).to_le_bytes());
        let mix = |hash: u64, byte: u8| (hash ^ u64::from(byte)).wrapping_mul(0x0100_0000_01b3);
        self.model.architecture().bytes().chain(sizes).fold(0xcbf2_9ce4_8422_2325, mix)
    }

    /// The exact number of bytes that [`save_state`](Self::save_state) would write now.
    pub fn state_size(&self, scope: StateScope) -> Result<usize> {
        let (spec, scope) = (self.model.runnable()?, self.effective(scope)?);
        let region_bytes = |&region: &Region| {
            let rows: usize = self.caches(spec, region).iter().map(|&(_, bytes)| bytes).sum();
            self.saved_cells(region, scope).len() * (CELL_BYTES + rows)
        };
        let states = self.saved_states(scope).len() * (8 + 4 * state_lens(spec).sum::<usize>());
        Ok(FIXED_BYTES + REGIONS.iter().map(region_bytes).sum::<usize>() + states)
    }

    /// Returns the number of bytes written.
    pub fn save_state(&mut self, scope: StateScope, out: &mut dyn Write) -> Result<usize> {
        let (model, size, scope) = (self.model.clone(), self.state_size(scope)?, self.effective(scope)?);
        let spec = model.runnable()?;
        self.settle()?;
        out.write_all(&STATE_MAGIC)?;
        write_words(out, [VERSION])?;
        out.write_all(&(size as u64).to_le_bytes())?;
        write_words(out, [scope.kind().0])?;
        out.write_all(&self.layout(spec).to_le_bytes())?;
        let mut rows = Vec::new();
        for region in REGIONS {
            let cells = self.saved_cells(region, scope);
            write_words(out, [cells.len() as u32])?;
            for &cell in &cells {
                write_words(out, [self.cells(region).positions()[cell] as u32])?;
                let owners = if scope == StateScope::Context { self.cells(region).owners(cell) } else { SeqSet::of(0) };
                owners.0.iter().try_for_each(|word| out.write_all(&word.to_le_bytes()))?;
            }
            for (cache, bytes) in self.caches(spec, region) {
                try_resize(&mut rows, cells.len() * bytes, 0)?;
                Self::running(&model, &mut self.executor)?.1.read_cells(cache, &cells, &mut rows)?;
                out.write_all(&rows)?;
            }
        }
        let states = self.saved_states(scope);
        write_words(out, [states.len() as u32])?;
        for (seq, pos) in states {
            write_words(out, [if scope == StateScope::Context { seq as u32 } else { 0 }, pos as u32])?;
            let mut layers = Self::running(&model, &mut self.executor)?.1.states(seq);
            layers.try_for_each(|state| out.write_all(bytemuck::cast_slice(state)))?;
        }
        Ok(size)
    }

    /// Replaces what `scope` covers, and returns the number of bytes read. A state that is refused changes nothing.
    pub fn restore_state(&mut self, scope: StateScope, state: &[u8]) -> Result<usize> {
        let (model, scope) = (self.model.clone(), self.effective(scope)?);
        let spec = model.runnable()?;
        let len = Self::state_len(state)?;
        let mut input = Input(Input(state).take(len)?);
        input.take(STATE_HEADER_BYTES)?;
        ensure!(input.word()? == scope.kind().0, "the state is not of {}", scope.kind().1);
        let same_layout = input.take(8)? == self.layout(spec).to_le_bytes();
        ensure!(same_layout, "the state was saved with another model or another cache type");
        let regions = [
            self.parse_cells(spec, REGIONS[0], scope, &mut input)?,
            self.parse_cells(spec, REGIONS[1], scope, &mut input)?,
        ];
        let mut states = Vec::new();
        for _ in 0..input.word()? {
            let (seq, pos) = (input.word()? as usize, input.position()?);
            let seq = scope.seq().unwrap_or(seq);
            let fits =
                self.memory.recurrent.as_ref().is_some_and(|slots| seq < slots.len() && states.len() < slots.len());
            ensure!(fits, "the state has sequence {seq}, which this context lacks");
            states.push((seq, pos, input.take(4 * state_lens(spec).sum::<usize>())?));
        }
        ensure!(input.0.is_empty(), "the state is damaged: {} bytes are left over", input.0.len());

        self.forget(scope);
        let written =
            REGIONS.into_iter().zip(&regions).try_for_each(|(region, saved)| self.write_cells(spec, region, saved));
        written.inspect_err(|_| self.forget(scope))?;
        for (seq, pos, bytes) in states {
            let mut input = Input(bytes);
            for state in Self::running(&model, &mut self.executor)?.1.states(seq) {
                let bytes = input.take(size_of_val(state))?;
                bytemuck::cast_slice_mut(state).copy_from_slice(bytes);
            }
            self.memory.set_recurrent(seq, Some(pos));
        }
        Ok(len)
    }

    /// The size of the state that starts with these [`STATE_HEADER_BYTES`] or more.
    pub fn state_len(header: &[u8]) -> Result<usize> {
        let mut input = Input(header);
        input.header(STATE_MAGIC)?;
        Ok(usize::try_from(u64::from_le_bytes(input.fixed()?)).unwrap_or(usize::MAX))
    }

    fn forget(&mut self, scope: StateScope) {
        match scope {
            StateScope::Context => {
                self.memory.clear();
                self.memory.encoded.clear();
            }
            StateScope::Sequence(seq) => {
                self.memory.remove(seq, &(0..Pos::MAX));
                self.memory.encoded.remove(seq, &(0..Pos::MAX));
            }
            StateScope::Checkpoint(seq) => self.memory.set_recurrent(seq, None),
        }
    }

    /// Parses a region, and checks that it will fit once `scope` is forgotten.
    fn parse_cells<'a>(
        &self,
        spec: &Spec,
        region: Region,
        scope: StateScope,
        input: &mut Input<'a>,
    ) -> Result<SavedCells<'a>> {
        let (count, target) = (input.word()? as usize, self.cells(region));
        let mut table = Input(input.take(count.saturating_mul(CELL_BYTES))?);
        let (mut cells, mut needed) = (Vec::new(), [0; MAX_SEQUENCES]);
        cells.try_reserve_exact(count)?;
        for _ in 0..count {
            let (pos, mut owners) = (table.position()?, SeqSet::default());
            for word in &mut owners.0 {
                *word = u64::from_le_bytes(table.fixed()?);
            }
            let owners = scope.seq().map_or(owners, SeqSet::of);
            ensure!(owners.first().is_some(), "the state is damaged: a token belongs to no sequence");
            owners.iter().filter(|_| region == Region::Sequences).try_for_each(|seq| self.check_sequence(seq))?;
            owners
                .iter()
                .map(|seq| target.stream(seq))
                .collect::<SeqSet>()
                .iter()
                .for_each(|stream| needed[stream] += 1);
            cells.push((pos, owners));
        }
        let room = match scope {
            StateScope::Context => target.per_stream(),
            StateScope::Sequence(seq) => {
                target.room(seq) + target.of(seq).filter(|&cell| target.owners(cell) == SeqSet::of(seq)).count()
            }
            StateScope::Checkpoint(_) => 0,
        };
        if let Some(needed) = needed.into_iter().find(|&needed| needed > room) {
            bail!("the state has {needed} tokens, but the cache has room for {room}");
        }
        let rows = self.caches(spec, region).into_iter().map(|(_, bytes)| input.take(count.saturating_mul(bytes)));
        Ok(SavedCells { cells, rows: rows.collect::<Result<_>>()? })
    }

    fn write_cells(&mut self, spec: &Spec, region: Region, saved: &SavedCells<'_>) -> Result<()> {
        let target = if region == Region::Sequences { &mut self.memory.cells } else { &mut self.memory.encoded };
        let mut moves = Vec::new();
        for (row, &(pos, owners)) in saved.cells.iter().enumerate() {
            // Sequences with a stream of their own each need a copy of a shared token.
            let copies = if target.is_shared() { vec![owners] } else { owners.iter().map(SeqSet::of).collect() };
            for seqs in copies {
                moves.push((row, target.insert(pos, seqs).ok_or_else(|| err!("the cache is full"))?));
            }
        }
        self.claim_memory()?;
        let caches = self.caches(spec, region);
        let (_, executor) = Self::running(&self.model, &mut self.executor)?;
        caches.iter().zip(&saved.rows).try_for_each(|(&(cache, _), rows)| executor.write_cells(cache, &moves, rows))
    }

    /// Writes the state and the caller's `tokens` to a file, atomically, and returns its size.
    pub fn save_state_file(&mut self, scope: StateScope, path: &Path, tokens: &[Token]) -> Result<usize> {
        let mut file = AtomicFile::create(path)?;
        let mut write = || {
            file.write_all(&FILE_MAGIC)?;
            write_words(&mut file, [VERSION, u32::try_from(tokens.len()).during(|| "too many tokens")?])?;
            write_words(&mut file, tokens.iter().map(|&token| token as u32))?;
            self.save_state(scope, &mut file)
        };
        let size = write().during(|| format!("cannot write {}", path.display()))?;
        file.commit().map(|()| 12 + 4 * tokens.len() + size)
    }

    /// Restores a state file that holds at most `max_tokens`, and returns its tokens and its size.
    pub fn restore_state_file(
        &mut self,
        scope: StateScope,
        path: &Path,
        max_tokens: usize,
    ) -> Result<(Vec<Token>, usize)> {
        let bytes = Mapping::open(path)?;
        let mut restore = || {
            let mut input = Input(&bytes);
            let tokens = input.tokens()?;
            ensure!(tokens.len() <= max_tokens, "it holds {} tokens, but there is room for {max_tokens}", tokens.len());
            let read = self.restore_state(scope, input.0)?;
            Ok::<_, hearth_base::Error>((tokens, bytes.len() - input.0.len() + read))
        };
        restore().during(|| path.display())
    }

    /// The tokens of a state file, and the number of bytes up to their end.
    pub fn state_file_tokens(path: &Path) -> Result<(Vec<Token>, usize)> {
        let bytes = Mapping::open(path)?;
        let mut input = Input(&bytes);
        Ok((input.tokens().during(|| path.display())?, bytes.len() - input.0.len()))
    }
}

fn write_words(out: &mut dyn Write, words: impl IntoIterator<Item = u32>) -> std::io::Result<()> {
    words.into_iter().try_for_each(|word| out.write_all(&word.to_le_bytes()))
}

struct Input<'a>(&'a [u8]);

impl<'a> Input<'a> {
    fn take(&mut self, len: usize) -> Result<&'a [u8]> {
        self.0.split_off(..len).ok_or_else(|| err!("the state is cut short"))
    }

    fn fixed<const N: usize>(&mut self) -> Result<[u8; N]> {
        let bytes = self.take(N)?;
        Ok(std::array::from_fn(|index| bytes[index]))
    }

    fn word(&mut self) -> Result<u32> {
        self.fixed().map(u32::from_le_bytes)
    }

    fn position(&mut self) -> Result<Pos> {
        let pos = self.word()? as Pos;
        ensure!((0..Pos::MAX).contains(&pos), "the state is damaged: it has position {pos}");
        Ok(pos)
    }

    fn header(&mut self, magic: [u8; 4]) -> Result<()> {
        ensure!(self.fixed()? == magic, "this is not a state that Hearth saved (llama.cpp's own cannot be read)");
        let version = self.word()?;
        ensure!(version == VERSION, "the state has version {version}; this Hearth reads version {VERSION}");
        Ok(())
    }

    fn tokens(&mut self) -> Result<Vec<Token>> {
        self.header(FILE_MAGIC)?;
        let count = self.word()? as usize;
        let (stored, mut tokens) = (self.take(count.saturating_mul(4))?, Vec::new());
        tokens.try_reserve_exact(count)?;
        tokens.extend(stored.as_chunks().0.iter().map(|&bytes| Token::from_le_bytes(bytes)));
        Ok(tokens)
    }
}
