//! A byte trie in two flat arrays: no allocation per node, and no recursion to build or drop it.

use hearth_base::Result;

use super::{Token, buffer};

#[derive(Clone, Copy)]
struct Node {
    /// A node's children are adjacent, so they end where the next node's begin.
    first_child: u32,
    token: Option<Token>,
}

/// Finds the tokens that a text starts with.
pub(super) struct Trie {
    /// In breadth-first order, then one extra node that ends the last list of children.
    nodes: Vec<Node>,
    /// The byte on the edge into each node.
    labels: Vec<u8>,
    /// The root's child for each byte, or 0: most walks end at their first step.
    roots: Vec<u32>,
}

impl Trie {
    /// Of several tokens with the same text, the highest is kept.
    pub fn new<'a>(entries: impl Iterator<Item = (&'a [u8], Token)>) -> Result<Self> {
        let mut keys = Vec::new();
        for entry in entries {
            buffer::push(&mut keys, entry)?;
        }
        keys.sort_unstable();

        let mut nodes = Vec::new();
        let mut labels = vec![0];
        // The nodes of one depth, each as the keys that pass through it.
        let mut level = vec![keys.as_slice()];
        let mut depth = 0;
        while !level.is_empty() {
            let mut next_level = Vec::new();
            for keys in level {
                let ending = keys.iter().take_while(|(text, _)| text.len() == depth).count();
                let token = keys[..ending].last().map(|&(_, token)| token);
                buffer::push(&mut nodes, Node { first_child: labels.len() as u32, token })?;
                for child in keys[ending..].chunk_by(|a, b| a.0[depth] == b.0[depth]) {
                    buffer::push(&mut labels, child[0].0[depth])?;
                    buffer::push(&mut next_level, child)?;
                }
            }
            level = next_level;
            depth += 1;
        }
        buffer::push(&mut nodes, Node { first_child: labels.len() as u32, token: None })?;

        let mut roots = vec![0; 256];
        for child in nodes[0].first_child..nodes[1].first_child {
            roots[usize::from(labels[child as usize])] = child;
        }
        Ok(Self { nodes, labels, roots })
    }

    fn child(&self, node: usize, byte: u8) -> Option<usize> {
        if node == 0 {
            let child = self.roots[usize::from(byte)] as usize;
            return (child != 0).then_some(child);
        }
        let first = self.nodes[node].first_child as usize;
        let labels = &self.labels[first..self.nodes[node + 1].first_child as usize];
        labels.binary_search(&byte).ok().map(|index| first + index)
    }

    /// One item for each byte of `text` that some key can follow: the token that ends there, if any.
    pub fn walk(&self, text: &[u8]) -> impl Iterator<Item = Option<Token>> {
        text.iter().scan(0, |node, &byte| {
            *node = self.child(*node, byte)?;
            Some(self.nodes[*node].token)
        })
    }

    /// The length and id of each token that `text` starts with, shortest first.
    pub fn prefixes(&self, text: &[u8]) -> impl Iterator<Item = (usize, Token)> {
        (1..).zip(self.walk(text)).filter_map(|(len, token)| Some((len, token?)))
    }
}
