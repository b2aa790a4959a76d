//! Orders candidates by logit, in place.

use std::cmp::Ordering;

use super::Candidate;

/// Up to this many winners are found with a heap, in one pass over the list.
const HEAP_LIMIT: usize = 128;

/// Moves the `count` highest logits to the front in descending order; the rest follow in any order.
/// NaN becomes negative infinity, so that the order is total.
pub(super) fn best_first(list: &mut [Candidate], count: usize) {
    let count = count.min(list.len());
    if count == 0 {
        return;
    }
    if count <= HEAP_LIMIT {
        let (heap, rest) = list.split_at_mut(count);
        heap.iter_mut().for_each(rule_out_nan);
        return heap_select(heap, rest);
    }
    list.iter_mut().for_each(rule_out_nan);
    if count < list.len() {
        list.select_nth_unstable_by(count, by_logit_then_id);
    }
    list[..count].sort_unstable_by(by_logit_then_id);
}

fn rule_out_nan(candidate: &mut Candidate) {
    candidate.logit = candidate.logit.max(f32::NEG_INFINITY);
}

fn by_logit_then_id(a: &Candidate, b: &Candidate) -> Ordering {
    b.logit.total_cmp(&a.logit).then(a.id.cmp(&b.id))
}

/// Bottom-up heapsort with the weakest winner at the root. This variant leaves equal logits in the
/// order that C++'s `partial_sort` does, which decides the token when two of them tie.
fn heap_select(heap: &mut [Candidate], rest: &mut [Candidate]) {
    for root in (0..heap.len() / 2).rev() {
        sift(heap, root);
    }
    let mut weakest = heap[0].logit;
    for challenger in rest {
        if challenger.logit > weakest {
            std::mem::swap(challenger, &mut heap[0]);
            sift(heap, 0);
            weakest = heap[0].logit;
        }
    }
    for end in (1..heap.len()).rev() {
        heap.swap(0, end);
        sift(&mut heap[..end], 0);
    }
}

/// Sinks `heap[root]` to a leaf along the weaker children, then lets it rise to its place.
fn sift(heap: &mut [Candidate], root: usize) {
    let mut at = root;
    while 2 * at + 1 < heap.len() {
        let (left, right) = (2 * at + 1, 2 * at + 2);
        let go_left = right == heap.len() || heap[right].logit > heap[left].logit;
        let child = if go_left { left } else { right };
        heap.swap(at, child);
        at = child;
    }
    while at > root && heap[(at - 1) / 2].logit > heap[at].logit {
        heap.swap(at, (at - 1) / 2);
        at = (at - 1) / 2;
    }
}
