//! The vocabulary's pieces as a prefix tree, for testing all of them against a grammar at once.

use hearth_base::{Result, ensure};

use super::{Vocab, buffer};
use crate::Token;

const NO_TOKEN: Token = -1;

/// The last byte of some prefix.
pub(crate) struct PieceNode {
    pub byte: u8,
    /// How many bytes come before this one.
    pub depth: u32,
    /// The index of the first node that does not extend this one.
    pub subtree_end: u32,
    token: Token,
}

impl PieceNode {
    /// The token whose piece ends here.
    pub fn token(&self) -> Option<Token> {
        (self.token != NO_TOKEN).then_some(self.token)
    }
}

/// Nodes lie in depth-first order, so a walk is a forward scan that can jump over subtrees.
/// Tokens that end generation, and those with no text, are left out.
pub(crate) struct PieceTree {
    nodes: Vec<PieceNode>,
    height: usize,
}

impl PieceTree {
    pub(super) fn of(vocab: &Vocab) -> Result<Self> {
        let text_tokens = (0..vocab.table.len() as Token).filter(|&token| !vocab.is_eog(token));
        let mut pieces = buffer::with_capacity(vocab.table.len())?;
        pieces.extend(text_tokens.filter_map(|token| Some((vocab.piece(token)?, token))));
        pieces.retain(|(piece, _)| !piece.is_empty());
        pieces.sort_unstable();

        let mut nodes: Vec<PieceNode> = Vec::new();
        let mut path: Vec<usize> = Vec::new();
        let mut previous: &[u8] = &[];
        for &(piece, token) in &pieces {
            // A piece always gets a last node of its own, even if another token has the same text.
            let stem = &piece[..piece.len() - 1];
            let shared = stem.iter().zip(previous).take_while(|(a, b)| a == b).count();
            path.truncate(shared);
            nodes.try_reserve(piece.len())?;
            ensure!(u32::try_from(nodes.len() + piece.len()).is_ok(), "the vocabulary is too large for a grammar");
            for (depth, &byte) in piece.iter().enumerate().skip(shared) {
                let token = if depth == stem.len() { token } else { NO_TOKEN };
                path.push(nodes.len());
                nodes.push(PieceNode { byte, depth: depth as u32, subtree_end: 0, token });
            }
            let end = nodes.len() as u32;
            path.iter().for_each(|&ancestor| nodes[ancestor].subtree_end = end);
            previous = piece;
        }
        let height = pieces.iter().map(|(piece, _)| piece.len()).max().unwrap_or(0);
        Ok(Self { nodes, height })
    }

    pub fn nodes(&self) -> &[PieceNode] {
        &self.nodes
    }

    /// The length of the longest piece.
    pub fn height(&self) -> usize {
        self.height
    }
}
