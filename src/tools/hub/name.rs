//! Names of hub models, and the checks that keep a name from leaving the cache's folder.

use std::fmt;
use std::str::FromStr;

use crate::paths::is_relative_path;
use hearth_base::{Error, Result, ensure};

/// `OWNER/NAME[@REVISION][:TAG]`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ModelName {
    /// `OWNER/NAME`.
    pub repository: String,
    /// A branch, a tag or a commit; `main` unless given.
    pub revision: String,
    /// Part of a file name, to choose among a repository's GGUF files.
    pub tag: Option<String>,
}

impl ModelName {
    /// The name without its owner.
    pub fn model(&self) -> &str {
        self.repository.rsplit('/').next().unwrap_or_default()
    }
}

impl FromStr for ModelName {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (rest, tag) = text.split_once(':').map_or((text, None), |(rest, tag)| (rest, Some(tag)));
        let (repository, revision) = rest.split_once('@').unwrap_or((rest, "main"));
        let plain = |part: &str| {
            !part.starts_with('.') && part.chars().all(|c| c.is_ascii_alphanumeric() || "._-/".contains(c))
        };
        let valid = |part: &str| is_relative_path(part) && plain(part);
        ensure!(
            repository.split('/').count() == 2 && valid(repository) && valid(revision) && tag.is_none_or(valid),
            "'{text}' is not a hub name of the form OWNER/NAME[@REVISION][:TAG]"
        );
        Ok(Self { repository: repository.into(), revision: revision.into(), tag: tag.map(Into::into) })
    }
}

impl fmt::Display for ModelName {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&self.repository)?;
        match self.revision.as_str() {
            "main" => Ok(()),
            revision => write!(out, "@{revision}"),
        }
    }
}

/// Whether `text` is a hexadecimal digest of `digits` digits.
pub(super) fn is_digest(text: &str, digits: usize) -> bool {
    text.len() == digits && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_has_a_repository_a_revision_and_a_tag() {
        let name: ModelName = "owner/model-1.5@refs/pr/3:Q4_K_M".parse().unwrap();
        assert_eq!(name.repository, "owner/model-1.5");
        assert_eq!(name.revision, "refs/pr/3");
        assert_eq!(name.tag.as_deref(), Some("Q4_K_M"));
        assert_eq!("a/b".parse::<ModelName>().unwrap().revision, "main");
    }

    #[test]
    fn paths_are_not_names() {
        for text in ["", "model", "/a/b", "./a", "../a", "a/..", "a/b/c", "a/b@", "a/b@../c", "a b/c", "C:\\a/b"] {
            assert!(text.parse::<ModelName>().is_err(), "{text}");
        }
    }
}
