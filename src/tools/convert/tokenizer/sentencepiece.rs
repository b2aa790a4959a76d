//! SentencePiece's `.model` files. The messages below hold only the fields that GGUF keeps.

use hearth_base::{During, Result, bail};
use prost::Message;

use super::{Algorithm, Kind, Token, Vocabulary};

#[derive(Message)]
struct Model {
    #[prost(message, repeated, tag = "1")]
    pieces: Vec<Piece>,
    #[prost(message, optional, tag = "2")]
    trainer: Option<Trainer>,
    #[prost(message, optional, tag = "3")]
    normalizer: Option<Normalizer>,
}

#[derive(Message)]
struct Piece {
    #[prost(string, tag = "1")]
    text: String,
    #[prost(float, tag = "2")]
    score: f32,
    #[prost(int32, optional, tag = "3")]
    kind: Option<i32>,
}

#[derive(Message)]
struct Trainer {
    #[prost(int32, optional, tag = "3")]
    algorithm: Option<i32>,
}

#[derive(Message)]
struct Normalizer {
    #[prost(bytes = "vec", tag = "2")]
    charsmap: Vec<u8>,
    #[prost(bool, optional, tag = "3")]
    add_space_prefix: Option<bool>,
    #[prost(bool, optional, tag = "4")]
    collapse_spaces: Option<bool>,
}

pub(super) fn read(bytes: &[u8]) -> Result<Vocabulary> {
    let model = Model::decode(bytes).during(|| "it is not a SentencePiece model")?;
    let algorithm = match model.trainer.and_then(|trainer| trainer.algorithm).unwrap_or(1) {
        1 => Algorithm::Unigram,
        2 => Algorithm::Spm,
        other => bail!("SentencePiece model type {other} is neither Unigram nor BPE"),
    };
    let mut vocabulary = Vocabulary::new(algorithm);
    for (id, piece) in model.pieces.into_iter().enumerate() {
        let kind = match piece.kind.unwrap_or(1) {
            1 => Kind::Normal,
            2 => Kind::Unknown,
            3 => Kind::Control,
            4 => Kind::UserDefined,
            5 => Kind::Unused,
            6 => Kind::Byte,
            other => bail!("piece {id} has the unknown type {other}"),
        };
        vocabulary.tokens.insert(id, Token { text: piece.text, score: piece.score, kind });
    }
    let normalizer = model.normalizer.unwrap_or_default();
    vocabulary.flags.insert("add_space_prefix", normalizer.add_space_prefix.unwrap_or(true));
    if algorithm == Algorithm::Unigram {
        vocabulary.flags.insert("remove_extra_whitespaces", normalizer.collapse_spaces.unwrap_or(true));
        vocabulary.charsmap = normalizer.charsmap;
    }
    Ok(vocabulary)
}
