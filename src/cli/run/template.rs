//! Chat templates: a model's own in Jinja, or one of the library's by name.

use hearth_base::{During, Result};
use hearth_text::Vocab;
use hearth_text::chat;
use jiff::Zoned;
use minijinja::syntax::SyntaxConfig;
use minijinja::{Environment, Error, ErrorKind, Value, context};

/// Steps that one rendering may take. A real template needs some hundreds for each message.
const FUEL: u64 = 20_000_000;
/// A system message that no template writes by itself.
const PROBE: &str = "a7f3c9";
const NAME: &str = "the chat template";

/// A role and what it said.
pub type Message<'a> = (&'a str, &'a str);

pub enum Template {
    BuiltIn(String),
    Jinja { jinja: Box<Environment<'static>>, has_system_role: bool },
}

impl Template {
    /// The variables are those that llama-server sets.
    pub fn new(source: &str, vocab: &Vocab, thinks: bool) -> Result<Self> {
        if !source.contains("{{") && !source.contains("{%") {
            return Ok(Self::BuiltIn(source.to_owned()));
        }
        let mut jinja = Environment::new();
        jinja.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build().during(|| NAME)?);
        jinja.set_fuel(Some(FUEL));
        jinja.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        jinja.add_function("raise_exception", |cause: String| Err::<(), _>(failure(cause)));
        jinja.add_function("strftime_now", |format: &str| now(format));
        for (name, format) in [("date_string", "%d %b %Y"), ("datetime", "%b %d %Y")] {
            jinja.add_global(name, now(format).during(|| NAME)?);
        }
        for (name, token) in [("bos_token", vocab.bos()), ("eos_token", vocab.eos())] {
            let piece = token.and_then(|token| vocab.piece(token)).unwrap_or_default();
            jinja.add_global(name, String::from_utf8_lossy(piece).into_owned());
        }
        for (name, value) in [
            ("add_generation_prompt", true),
            ("enable_thinking", thinks),
            ("preserve_reasoning", true),
            ("preserve_thinking", true),
            ("clear_thinking", false),
            ("truncate_history_thinking", false),
            ("drop_thinking", false),
        ] {
            jinja.add_global(name, value);
        }
        jinja.add_template_owned(NAME, without_training_marks(source)).during(|| "give --template or --raw")?;
        // A template without a system role refuses or drops that message.
        let probed = render_jinja(&jinja, &[("system", PROBE), ("user", "?")]);
        Ok(Self::Jinja { jinja: Box::new(jinja), has_system_role: probed.is_ok_and(|text| text.contains(PROBE)) })
    }

    /// The prompt, which ends with the opening of a reply. It leaves out what the tokenizer adds itself.
    pub fn render(&self, messages: &[Message<'_>], vocab: &Vocab) -> Result<Vec<u8>> {
        let (jinja, has_system_role) = match self {
            Self::Jinja { jinja, has_system_role } => (jinja, has_system_role),
            Self::BuiltIn(name) => {
                let messages = messages.iter().map(|(role, text)| (role.as_bytes(), text.as_bytes()));
                let messages = Vec::from_iter(messages.map(|(role, content)| chat::Message { role, content }));
                return chat::apply(name.as_bytes(), &messages, true).during(|| "give --template or --raw");
            }
        };
        let text = match messages {
            [("system", system), (role, first), rest @ ..] if !has_system_role => {
                render_jinja(jinja, &[&[(*role, &*format!("{system}\n{first}"))], rest].concat())
            }
            _ => render_jinja(jinja, messages),
        };
        let (text, added) = (text?, |is_added: bool, token: Option<_>| vocab.piece(token.filter(|_| is_added)?));
        let text = text.as_bytes();
        let text = added(vocab.add_bos(), vocab.bos()).and_then(|bos| text.strip_prefix(bos)).unwrap_or(text);
        Ok(added(vocab.add_eos(), vocab.eos()).and_then(|eos| text.strip_suffix(eos)).unwrap_or(text).to_vec())
    }
}

fn render_jinja(jinja: &Environment<'_>, messages: &[Message<'_>]) -> Result<String> {
    let messages = Value::from_iter(messages.iter().map(|&(role, content)| context! { role, content }));
    jinja.get_template(NAME).and_then(|it| it.render(context! { messages })).during(|| "give --template or --raw")
}

fn failure(cause: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, cause.to_string())
}

fn now(format: &str) -> Result<String, Error> {
    jiff::fmt::strtime::format(format, &Zoned::now()).map_err(failure)
}

/// Transformers marks the text to train on with a `generation` block, which is not Jinja's and writes its body.
fn without_training_marks(source: &str) -> String {
    let tags = ["{% ", "{%- "].into_iter().flat_map(|open| [" %}", " -%}"].map(|close| (open, close)));
    tags.fold(source.to_owned(), |text, (open, close)| {
        let tag = |name| format!("{open}{name}{close}");
        text.replace(&tag("generation"), &tag("if true")).replace(&tag("endgeneration"), &tag("endif"))
    })
}
