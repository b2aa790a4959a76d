//! The turns so far, and the prompt that they make.

use std::collections::VecDeque;

use hearth::Token;
use hearth_base::{During, Result, ensure, warn};
use hearth_text::Vocab;
use hearth_text::chat::{self, Message};

pub struct Conversation<'a> {
    /// Without one there are no turns: each text stands alone.
    template: Option<&'a [u8]>,
    system: Option<String>,
    /// Questions and their answers, the oldest first.
    turns: VecDeque<(String, String)>,
}

impl<'a> Conversation<'a> {
    pub fn new(template: Option<&'a [u8]>, system: Option<String>) -> Result<Self> {
        ensure!(
            template.is_some() || system.is_none(),
            "this model has no chat template for --system; give --template"
        );
        Ok(Self { template, system, turns: VecDeque::new() })
    }

    /// The prompt for `question`, after as many of the latest turns as leave room for an answer.
    pub fn ask(&mut self, question: &str, vocab: &Vocab, context: usize) -> Result<Vec<Token>> {
        let prompt_from = |first_turn| vocab.tokenize(&self.text(first_turn, question)?, true, true);
        let (mut prompt, mut forgotten) = (prompt_from(0)?, 0);
        if prompt.len() > context * 3 / 4 {
            // Forgetting means reading everything again, so forget enough for several more turns.
            while prompt.len() > context / 2 && forgotten < self.turns.len() {
                forgotten += 1;
                prompt = prompt_from(forgotten)?;
            }
        }
        ensure!(!prompt.is_empty(), "the prompt is empty");
        let length = prompt.len();
        ensure!(length < context, "the prompt has {length} tokens, but the context holds {context}; raise --context");
        if forgotten > 0 {
            warn!("the context is nearly full, so the oldest {forgotten} of {} turns are forgotten", self.turns.len());
            self.turns.drain(..forgotten);
        }
        Ok(prompt)
    }

    pub fn answered(&mut self, question: &str, answer: String) {
        if self.template.is_some() {
            self.turns.push_back((question.to_owned(), answer));
        }
    }

    fn text(&self, first_turn: usize, question: &str) -> Result<Vec<u8>> {
        let Some(template) = self.template else { return Ok(question.into()) };
        let system = self.system.as_deref().map(|text| ("system", text));
        let turns =
            self.turns.range(first_turn..).flat_map(|(asked, answer)| [("user", &asked[..]), ("assistant", answer)]);
        let messages = system.into_iter().chain(turns).chain([("user", question)]);
        let messages: Vec<_> =
            messages.map(|(role, text)| Message { role: role.as_bytes(), content: text.as_bytes() }).collect();
        chat::apply(template, &messages, true).during(|| "give --template or --raw")
    }
}
