//! Letting a model write its own calibration text.

use super::{Passage, spec_of};
use hearth::{Batch, Context, ContextOptions, Model, Pos, Token};
use hearth_base::{Progress, Result, err};
use std::sync::Arc;

/// Passages that are written together, so that each pass over the weights serves many.
const TOGETHER: usize = 16;
/// A little below 1, as users' settings are.
const TEMPERATURE: f32 = 0.9;

/// Left to itself a model writes one kind of text, so each passage starts from one of these.
const OPENINGS: [&str; 20] = [
    "The harbour town was founded in 1742, and by the end of the century",
    "She put down the letter, looked out of the window and said,",
    "def merge_sorted(left, right):\n    \"\"\"Merge two sorted lists.\"\"\"\n",
    "Officials said on Tuesday that the new rules would",
    "Question: Why does ice float on water?\nAnswer:",
    "The band's third album, released in March 1997, reached number",
    "#include <stdio.h>\n\nstatic int parse_line(const char *line,",
    "Let f be a continuous function on [0, 1]. We show that",
    "In the second half of the season the team won eleven of",
    "To make the sauce, melt the butter in a small pan and",
    "The species is found in wet forests of eastern Australia, where",
    "User: My laptop will not start. What should I try?\nAssistant:",
    "Die Stadt liegt am rechten Ufer des Flusses und hat",
    "This agreement is made between the tenant and the landlord, who",
    "During the battle, the second division was ordered to",
    "## Installation\n\nDownload the latest release and run",
    "Patients in the treatment group (n = 214) showed",
    "Honestly, I did not expect to like this film, but",
    "La ville est connue pour son marché et",
    "Revenue for the third quarter rose by 12% to",
];

pub(super) struct Writer<'a> {
    pub model: &'a Arc<Model>,
    pub length: usize,
    pub threads: usize,
    pub progress: Progress<'a>,
}

impl Writer<'_> {
    /// `count` different texts of the full length.
    pub fn write(&self, count: usize) -> Result<Vec<Vec<Token>>> {
        let (spec, vocab, mut rng) = (spec_of(self.model), self.model.vocab(), fastrand::Rng::with_seed(2));
        let opening = |index: usize| {
            // A model without a tokenizer starts from any token.
            let tokens = vocab.tokenize(OPENINGS[index % OPENINGS.len()].as_bytes(), false, false).ok();
            let mut tokens =
                tokens.filter(|it| !it.is_empty()).unwrap_or_else(|| vec![rng.usize(..spec.vocab_size) as Token]);
            tokens.truncate(self.length / 2);
            tokens
        };
        let openings: Vec<_> = (0..count).map(opening).collect();
        if spec.encoder.is_none() {
            let first = vocab.bos().filter(|_| vocab.add_bos());
            let begun = openings.into_iter().map(|tokens| first.into_iter().chain(tokens).collect());
            let passages =
                self.complete(begun.map(|tokens| Passage { source: Vec::new(), tokens }).collect(), false)?;
            return Ok(passages.into_iter().map(|passage| passage.tokens).collect());
        }
        let start = self.model.decoder_start()?;
        let begun = |source: Vec<Token>| Passage { tokens: [&[start], &source[..]].concat(), source };
        let passages = self.complete(openings.into_iter().map(begun).collect(), false)?;
        Ok(passages.into_iter().map(|passage| passage.tokens[1..].to_vec()).collect())
    }

    /// Gives each source to the encoder, and lets the decoder answer.
    pub fn answer(&self, sources: Vec<Vec<Token>>) -> Result<Vec<Passage>> {
        let (start, vocab) = (self.model.decoder_start()?, self.model.vocab());
        let begun = |mut source: Vec<Token>| {
            source.truncate(self.length - 1);
            source.extend(vocab.eos().filter(|_| vocab.add_eos()));
            Passage { source, tokens: vec![start] }
        };
        self.complete(sources.into_iter().map(begun).collect(), true)
    }

    /// Continues every passage to the full length, or with `may_end` until the model ends it.
    fn complete(&self, mut passages: Vec<Passage>, may_end: bool) -> Result<Vec<Passage>> {
        const STAGE: &str = "writing text";
        const SHORTEST: usize = 8;
        let Self { model, length, threads, progress } = *self;
        let options = ContextOptions {
            context: TOGETHER * length,
            sequences: TOGETHER,
            threads,
            batch_threads: threads,
            ..ContextOptions::default()
        };
        let (mut context, mut batch) = (Context::new(Arc::clone(model), options)?, Batch::default());
        let (mut rng, total) = (fastrand::Rng::with_seed(3), (passages.len() * length) as u64);
        for (round, together) in passages.chunks_mut(TOGETHER).enumerate() {
            context.clear(false)?;
            batch.clear();
            together.iter().enumerate().for_each(|(seq, passage)| batch.push_run(&passage.source, 0, seq));
            if !batch.entries.is_empty() {
                context.encode(&batch)?;
            }
            for position in 0..length - 1 {
                progress(STAGE, (round * TOGETHER * length + position * together.len()) as u64, total);
                let going = Vec::from_iter((0..together.len()).filter(|&seq| position < together[seq].tokens.len()));
                if going.is_empty() {
                    break;
                }
                batch.clear();
                going.iter().for_each(|&seq| batch.push(together[seq].tokens[position], position as Pos, seq, true));
                context.decode(&batch)?;
                for (index, &seq) in going.iter().enumerate() {
                    let (tokens, logits) = (&mut together[seq].tokens, context.logits(index as isize)?);
                    if position + 1 < tokens.len() {
                        continue;
                    }
                    for &ending in model.vocab().eog_tokens().iter().filter(|_| !may_end || position < SHORTEST) {
                        logits[ending as usize] = f32::MIN / 2.0;
                    }
                    tokens.extend(Some(sample(logits, &mut rng)?).filter(|&token| !model.vocab().is_eog(token)));
                }
            }
        }
        progress(STAGE, total, total);
        Ok(passages)
    }
}

fn sample(logits: &mut [f32], rng: &mut fastrand::Rng) -> Result<Token> {
    hearth_cpu::scale(logits, TEMPERATURE.recip());
    hearth_cpu::softmax(logits);
    let mut left = rng.f64() * logits.iter().map(|&chance| f64::from(chance)).sum::<f64>();
    let is_reached = |&chance: &f32| {
        left -= f64::from(chance);
        left < 0.0
    };
    Ok(logits.iter().position(is_reached).ok_or_else(|| err!("the model's logits are not numbers"))? as Token)
}
