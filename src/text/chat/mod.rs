//! The built-in chat templates: a conversation as the prompt that a model was trained on.
//!
//! This is not a Jinja engine. A model's Jinja source only serves to recognise its template.

mod detect;
mod templates;

use std::ffi::CStr;

use hearth_base::{Result, err};

use self::templates::{Lead, Place, TEMPLATES, Template};
use crate::vocab::buffer;
use crate::vocab::unicode::is_c_space;

/// One message of a conversation.
#[derive(Clone, Copy, Debug)]
pub struct Message<'a> {
    /// Usually `system`, `user` or `assistant`.
    pub role: &'a [u8],
    pub content: &'a [u8],
}

/// Formats `messages`. `template` is a built-in name or a model's Jinja source, and `add_assistant`
/// ends the text with the opening of a reply.
pub fn apply(template: &[u8], messages: &[Message<'_>], add_assistant: bool) -> Result<Vec<u8>> {
    let template = detect::template(template).ok_or_else(|| {
        let start = String::from_utf8_lossy(&template[..template.len().min(40)]);
        err!("chat template {start:?} is not a built-in name, and resembles no built-in template")
    })?;
    let mut writer = Writer::default();
    writer.conversation(template, messages, add_assistant)?;
    Ok(writer.out)
}

/// The names that [`apply`] accepts, sorted.
pub fn builtin_names() -> impl ExactSizeIterator<Item = &'static CStr> {
    TEMPLATES.iter().map(|template| template.name)
}

#[derive(Default)]
struct Writer {
    out: Vec<u8>,
    /// System text that waits for the next message, in templates with no system role.
    held: Vec<u8>,
}

impl Writer {
    fn conversation(&mut self, template: &Template, messages: &[Message<'_>], add_assistant: bool) -> Result<()> {
        let opens_with_system = messages.first().map(|first| first.role == b"system");
        self.leads(template, |lead| match lead {
            Lead::Always => true,
            Lead::UnlessEmpty => opens_with_system.is_some(),
            Lead::UnlessSystem => opens_with_system != Some(true),
            Lead::UnlessEmptyOrSystem => opens_with_system == Some(false),
            Lead::AfterReply => false,
        })?;
        for (index, message) in messages.iter().enumerate() {
            if index > 0 && !matches!(messages[index - 1].role, b"system" | b"user") {
                self.leads(template, |lead| lead == Lead::AfterReply)?;
            }
            let turn = template.turns.iter().find(|(place, role, _)| {
                let in_place = match place {
                    Place::Any => true,
                    Place::First => index == 0,
                    Place::Last => index + 1 == messages.len(),
                };
                in_place && (*role == "*" || role.as_bytes() == message.role)
            });
            if let Some((_, _, format)) = turn {
                self.message(format, message)?;
            }
        }
        if add_assistant { self.write(template.reply.as_bytes()) } else { Ok(()) }
    }

    fn leads(&mut self, template: &Template, applies: impl Fn(Lead) -> bool) -> Result<()> {
        template.leads.iter().filter(|(lead, _)| applies(*lead)).try_for_each(|(_, text)| self.write(text.as_bytes()))
    }

    fn message(&mut self, mut format: &str, message: &Message<'_>) -> Result<()> {
        while let Some((literal, rest)) = format.split_once('{')
            && let Some((field, rest)) = rest.split_once('}')
        {
            self.write(literal.as_bytes())?;
            self.field(field, message)?;
            format = rest;
        }
        self.write(format.as_bytes())
    }

    fn field(&mut self, field: &str, message: &Message<'_>) -> Result<()> {
        match field {
            "text" => self.write(message.content),
            "trimmed" => self.write(trim(message.content)),
            "role" => self.write(message.role),
            "Role" => self.write_capitalized(message.role, 1),
            "ROLE" => self.write_capitalized(message.role, usize::MAX),
            "hold text" => buffer::append(&mut self.held, message.content),
            "hold trimmed" => buffer::append(&mut self.held, trim(message.content)),
            "held" if self.held.is_empty() => Ok(()),
            "held" => {
                let held = std::mem::take(&mut self.held);
                self.write(&held)?;
                self.write(b"\n\n")
            }
            _ => Err(err!("a built-in chat template uses the unknown field {{{field}}}")),
        }
    }

    fn write(&mut self, bytes: &[u8]) -> Result<()> {
        buffer::ensure_returnable(self.out.len() + bytes.len())?;
        buffer::append(&mut self.out, bytes)
    }

    fn write_capitalized(&mut self, text: &[u8], capitals: usize) -> Result<()> {
        let start = self.out.len();
        self.write(text)?;
        self.out[start..][..capitals.min(text.len())].make_ascii_uppercase();
        Ok(())
    }
}

fn trim(text: &[u8]) -> &[u8] {
    let text = &text[text.iter().take_while(|&&byte| is_c_space(byte)).count()..];
    &text[..text.len() - text.iter().rev().take_while(|&&byte| is_c_space(byte)).count()]
}

#[cfg(test)]
mod tests {
    use super::*;

    const CHAT: [(&str, &str); 4] =
        [("system", " Be brief. "), ("user", "Hi"), ("assistant", "Hello"), ("user", "{text}")];

    fn format(template: &[u8]) -> Result<String> {
        let messages = CHAT.map(|(role, content)| Message { role: role.as_bytes(), content: content.as_bytes() });
        apply(template, &messages, true).map(|text| String::from_utf8(text).unwrap())
    }

    #[test]
    fn system_text_joins_the_first_turn_where_there_is_no_system_role() {
        let expected = "<start_of_turn>user\nBe brief.\n\nHi<end_of_turn>\n<start_of_turn>model\nHello<end_of_turn>\n\
                        <start_of_turn>user\n{text}<end_of_turn>\n<start_of_turn>model\n";
        assert_eq!(format(b"{{ '<start_of_turn>' + role }}").unwrap(), expected);
    }

    #[test]
    fn a_reply_closes_a_llama2_turn() {
        let expected = "[INST] <<SYS>>\n Be brief. \n<</SYS>>\n\nHi [/INST]Hello</s><s>[INST] {text} [/INST]";
        assert_eq!(format(b"llama2-sys-bos").unwrap(), expected);
    }

    #[test]
    fn every_name_is_sorted_and_keeps_the_users_words() {
        assert!(builtin_names().is_sorted_by(|a, b| a < b));
        for name in builtin_names() {
            let text = format(name.to_bytes()).unwrap();
            assert!(text.contains("Hi") && text.contains("Hello") && text.matches("{text}").count() == 1, "{name:?}");
        }
    }

    #[test]
    fn an_unknown_template_is_quoted() {
        assert!(format(b"nope").unwrap_err().to_string().contains("nope"));
    }
}
