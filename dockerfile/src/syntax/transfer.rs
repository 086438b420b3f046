//! The arguments of `COPY` and `ADD`.

use super::flags::Flags;
use super::here_document::{HereDocument, Marker};
use super::statement::Statement;
use super::{split, values};
use crate::error::{excerpt, fail};
use crate::word::Word;
use crate::{Result, Source};

#[derive(Clone, Debug)]
pub struct CopyArguments {
    /// Any name is an image's until the plan finds a stage that has it.
    pub from: Option<Source>,
    pub items: Vec<CopyItem>,
    pub destination: Word,
    pub owner: Word,
    pub mode: Word,
    pub unpacks: bool,
}

#[derive(Clone, Debug)]
pub enum CopyItem {
    Path(Word),
    Text { name: String, content: Word },
}

pub fn parse(
    statement: &Statement,
    flags: &mut Flags<'_>,
    arguments: &str,
) -> Result<CopyArguments> {
    let keyword = &statement.keyword;
    let unpacks = keyword == "ADD";
    let from = if unpacks { None } else { flags.take("from")? };
    let from = from.as_ref().map(source).transpose()?;
    let owner = flags.take("chown")?.unwrap_or_default();
    let mode = flags.take("chmod")?.unwrap_or_default();
    mode.constant().map(values::mode).transpose()?;
    flags.ignore_switch("link")?;

    let mut items = items(statement, arguments)?;
    let destination = match items.pop() {
        Some(CopyItem::Path(destination)) if !items.is_empty() => destination,
        _ => fail!("{keyword} needs a source and a destination; write {keyword} SOURCE... PATH"),
    };
    for item in &items {
        if let CopyItem::Path(path) = item {
            values::check_is_local(path.constant_start())?;
            path.constant().map(values::check_source).transpose()?;
        }
    }
    Ok(CopyArguments { from, items, destination, owner, mode, unpacks })
}

fn source(from: &Word) -> Result<Source> {
    match from.constant() {
        Some("") => fail!("--from is empty; name a stage or an image"),
        Some(name) => Ok(Source::Image(name.into())),
        None => fail!(
            "variables are not supported in --from, as in Docker; \
             add a stage `FROM $IMAGE AS name`, and copy from that"
        ),
    }
}

fn items(statement: &Statement, mut arguments: &str) -> Result<Vec<CopyItem>> {
    let path = |text: &str| Word::parse(text, statement.escape).map(CopyItem::Path);
    if let Some(paths) = split::json_array(arguments)? {
        return paths.iter().map(|text| path(text)).collect();
    }
    let mut items = Vec::new();
    let mut documents = statement.here_documents.iter();
    while let Some((word, rest)) = split::first_word(arguments, statement.escape) {
        if let Some((_, after_marker)) = Marker::strip(arguments)
            && let Some(document) = documents.next()
        {
            items.push(text(document)?);
            arguments = after_marker;
        } else {
            items.push(path(word)?);
            arguments = rest;
        }
    }
    Ok(items)
}

fn text(HereDocument { marker, body }: &HereDocument) -> Result<CopyItem> {
    let name = marker.name.clone();
    if name.contains('/') || name == "." || name == ".." {
        fail!("`{}` cannot name a here-document's file; use a plain name", excerpt(&name));
    }
    let content = if marker.expands {
        Word::parse_here_document(body)?
    } else {
        Word::verbatim(body.clone())
    };
    Ok(CopyItem::Text { name, content })
}
