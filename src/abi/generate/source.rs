//! What one crate of the C layer declares.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use syn::{Attribute, Expr, Item, ItemEnum, ItemFn, Lit, Meta, MetaNameValue};

/// The top-level items of every file of a crate.
pub struct Source {
    /// The crate's folder.
    pub folder: PathBuf,
    pub items: Vec<Item>,
}

impl Source {
    pub fn read(folder: &str) -> Result<Self> {
        let mut source = Self { folder: folder.into(), items: Vec::new() };
        source.add(Path::new(folder)).with_context(|| format!("cannot read {folder}"))?;
        Ok(source)
    }

    fn add(&mut self, path: &Path) -> Result<()> {
        if path.is_dir() {
            let mut entries = fs::read_dir(path)?.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>()?;
            entries.sort();
            entries.iter().try_for_each(|entry| self.add(entry))?;
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            self.items.extend(syn::parse_file(&fs::read_to_string(path)?)?.items);
        }
        Ok(())
    }

    /// Exported functions, each with its linker symbol.
    pub fn exports(&self) -> impl Iterator<Item = (String, &ItemFn)> {
        self.functions()
            .filter_map(|function| Some((symbol(function).or_else(|| self.object_symbol(function))?, function)))
    }

    fn functions(&self) -> impl Iterator<Item = &ItemFn> {
        self.items.iter().filter_map(|item| if let Item::Fn(function) = item { Some(function) } else { None })
    }

    /// The arguments of each top-level macro call, split into words.
    pub fn macro_words(&self) -> impl Iterator<Item = Vec<String>> {
        self.items.iter().filter_map(|item| {
            let Item::Macro(call) = item else { return None };
            let text = call.mac.tokens.to_string();
            let words = text.split(|letter: char| !letter.is_alphanumeric() && letter != '_');
            Some(words.filter(|word| !word.is_empty()).map(String::from).collect())
        })
    }

    /// The symbol in a call of the form `export_returning_object! { "symbol" => fn function(..) }`.
    fn object_symbol(&self, function: &ItemFn) -> Option<String> {
        self.macro_words().find_map(|words| match &words[..] {
            [symbol, keyword, name, ..] if keyword == "fn" && function.sig.ident == name => Some(symbol.clone()),
            _ => None,
        })
    }

    /// The names of all types, constants and exported symbols.
    pub fn names(&self) -> impl Iterator<Item = String> {
        self.items.iter().filter_map(|item| match item {
            Item::Fn(function) => symbol(function),
            Item::Const(item) => Some(item.ident.to_string()),
            Item::Enum(item) => Some(item.ident.to_string()),
            Item::Struct(item) => Some(item.ident.to_string()),
            Item::Type(item) => Some(item.ident.to_string()),
            Item::Union(item) => Some(item.ident.to_string()),
            _ => None,
        })
    }

    /// The enums declared through `c_enums!`.
    pub fn c_enums(&self) -> Result<Vec<ItemEnum>> {
        let mut enums = Vec::new();
        for item in &self.items {
            if let Item::Macro(call) = item
                && call.mac.path.is_ident("c_enums")
            {
                for item in call.mac.parse_body::<syn::File>()?.items {
                    if let Item::Enum(declaration) = item {
                        enums.push(declaration);
                    }
                }
            }
        }
        Ok(enums)
    }

    /// The value of a string literal, or of a string constant of this crate.
    pub fn string(&self, expression: &Expr) -> Option<String> {
        let Expr::Path(name) = expression else { return literal(expression) };
        self.items.iter().find_map(|item| match item {
            Item::Const(constant) if name.path.segments.last()?.ident == constant.ident => literal(&constant.expr),
            _ => None,
        })
    }
}

/// An item's doc comment on one line.
pub fn documentation(attributes: &[Attribute]) -> String {
    let lines = attributes.iter().filter_map(|attribute| match &attribute.meta {
        Meta::NameValue(pair) if pair.path.is_ident("doc") => literal(&pair.value),
        _ => None,
    });
    lines.collect::<String>().trim().to_owned()
}

fn literal(expression: &Expr) -> Option<String> {
    match expression {
        Expr::Lit(syn::ExprLit { lit: Lit::Str(text), .. }) => Some(text.value()),
        _ => None,
    }
}

fn symbol(function: &ItemFn) -> Option<String> {
    let mut marks = function.attrs.iter().filter(|attribute| attribute.path().is_ident("unsafe"));
    marks.find_map(|attribute| match attribute.parse_args().ok()? {
        Meta::Path(path) if path.is_ident("no_mangle") => Some(function.sig.ident.to_string()),
        Meta::NameValue(MetaNameValue { path, value, .. }) if path.is_ident("export_name") => literal(&value),
        _ => None,
    })
}
