//! Places in a parse, and interned sets of them.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::program::Address;

/// The number of an interned set. Equal sets have equal numbers.
pub(super) type SetId = u32;

/// The empty set, in every table.
pub(super) const EMPTY: SetId = 0;

/// What a set costs besides its items: its allocation and two table entries.
const SET_OVERHEAD_BYTES: usize = 80;

/// An operation to match next, and everywhere that matching goes on when its rule returns.
///
/// Since `callers` is a set, all the ways to reach a rule share one item. That keeps ambiguous
/// grammars polynomial where a list of stacks would grow exponentially.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct Item {
    pub at: Address,
    pub callers: SetId,
}

pub(super) struct ItemSets {
    sets: Vec<Arc<[Item]>>,
    ids: FxHashMap<Arc<[Item]>, SetId>,
    bytes: usize,
}

impl ItemSets {
    pub fn new() -> Self {
        let mut table = Self { sets: Vec::new(), ids: FxHashMap::default(), bytes: 0 };
        table.intern(&mut Vec::new());
        table
    }

    pub fn get(&self, id: SetId) -> &[Item] {
        &self.sets[id as usize]
    }

    pub fn count(&self) -> usize {
        self.sets.len()
    }

    /// Roughly the memory held.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// The number of the set of `items`, which are left sorted and distinct.
    pub fn intern(&mut self, items: &mut Vec<Item>) -> SetId {
        items.sort_unstable();
        items.dedup();
        if let Some(&id) = self.ids.get(items.as_slice()) {
            return id;
        }
        let id = self.sets.len() as SetId;
        let set: Arc<[Item]> = items.as_slice().into();
        self.bytes += size_of_val(&*set) + SET_OVERHEAD_BYTES;
        self.ids.insert(set.clone(), id);
        self.sets.push(set);
        id
    }

    /// Copies into `other` just the sets that `roots` can return to, and gives `roots` renumbered.
    /// A set refers only to older ones, so one sweep down finds them and one sweep up copies them.
    pub fn export(&self, roots: &[Item], other: &mut Self) -> Vec<Item> {
        let mut live = vec![false; self.count()];
        roots.iter().for_each(|item| live[item.callers as usize] = true);
        for id in (0..self.count()).rev() {
            if live[id] {
                self.sets[id].iter().for_each(|item| live[item.callers as usize] = true);
            }
        }
        let renumber = |items: &[Item], new_ids: &[SetId]| -> Vec<Item> {
            items.iter().map(|item| Item { callers: new_ids[item.callers as usize], ..*item }).collect()
        };
        let mut new_ids = vec![EMPTY; self.count()];
        for id in (0..self.count()).filter(|&id| live[id]) {
            new_ids[id] = other.intern(&mut renumber(&self.sets[id], &new_ids));
        }
        renumber(roots, &new_ids)
    }
}
