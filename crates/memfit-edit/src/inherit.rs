//! Configs that are made of others: Hydra's `defaults`, and the `_base_` of mmengine and its like.
//!
//! Which of them wins depends on the reader, so a key is changed in every one that has it.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use crate::{Decoded, Format, as_text, read, set};

/// Detectron2 and Swin spell it otherwise.
const BASE_KEYS: &[&str] = &["_base_", "_BASE_", "BASE"];
const MOST_FILES: usize = 500;

/// A file, and the key under which its contents end up.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Part {
    file: PathBuf,
    package: Vec<String>,
}

/// The files that `config` is made of which have `key`, each with the key's name there. `words` are the job's
/// command, which may choose Hydra's options.
pub fn holders(config: &Path, key: &str, words: &[String]) -> Vec<(PathBuf, String)> {
    if !matches!(Format::of(config), Ok(Format::Yaml | Format::Python)) {
        return Vec::new();
    }
    let mut waiting = vec![Part { file: config.to_owned(), package: Vec::new() }];
    let (mut seen, mut found) = (HashSet::new(), Vec::new());
    while let Some(mut part) = waiting.pop().filter(|_| seen.len() < MOST_FILES) {
        let Ok(saved) = read(&part.file) else { continue };
        let is_first = seen.is_empty();
        let text = as_text(&Decoded::of(&saved).bytes).into_owned();
        if let Some(package) = declared_package(&text).filter(|_| !is_first) {
            part.package = within(&[], package);
        }
        if !seen.insert(part.clone()) {
            continue;
        }
        let own_key =
            part.package.iter().try_fold(key, |key, name| key.strip_prefix(name)?.strip_prefix('.'));
        if let Some(own_key) = own_key.filter(|key| set(&part.file, &saved, key, "0").is_ok()) {
            found.push((part.file.clone(), own_key.to_owned()));
        }
        waiting.extend(parts_of(&part, &text, if is_first { words } else { &[] }));
    }
    found
}

fn parts_of(part: &Part, text: &str, words: &[String]) -> Vec<Part> {
    let places = Format::of(&part.file).and_then(|format| format.places(text)).unwrap_or_default();
    let file = std::path::absolute(&part.file).unwrap_or_default();
    let folder = file.parent().unwrap_or(&file);
    let (mut parts, mut options) = (Vec::new(), Vec::new());
    for place in &places {
        let value = text[place.range.clone()].trim_matches(['"', '\'']);
        match place.path.as_slice() {
            [name, ..] if BASE_KEYS.contains(&name.as_str()) => {
                let files = value.split(['"', '\'']).filter_map(|name| folder.join(name).canonicalize().ok());
                parts.extend(files.filter(|it| it.is_file()).map(|file| Part { file, ..part.clone() }));
            }
            [list, _] if list == "defaults" => options.push(value.rsplit_once('/').unwrap_or(("", value))),
            [list, _, group, ..] if list == "defaults" => options.push((group, value)),
            _ => {}
        }
    }
    if !options.is_empty() {
        options.extend(words.iter().filter_map(|word| word.trim_start_matches('+').split_once('=')));
    }
    parts.extend(options.into_iter().filter_map(|(group, option)| option_of(part, folder, group, option)));
    parts
}

/// `group` is as in `override /data@train`.
fn option_of(parent: &Part, folder: &Path, group: &str, option: &str) -> Option<Part> {
    let group = group.rsplit(' ').next()?;
    let ((group, of_group), (option, of_option)) = (split_package(group), split_package(option));
    let name = Path::new(group.trim_start_matches('/'))
        .join(option.trim_end_matches(".yaml").trim_start_matches('/'));
    // The root of the configs is not known, so a path from there is looked for on the way up.
    let mut candidates = folder.ancestors().map(|root| root.join(&name).with_added_extension("yaml"));
    let file = candidates.find(|file| file.is_file())?.canonicalize().ok()?;
    Some(Part { file, package: within(&parent.package, of_group.or(of_option).unwrap_or(group)) })
}

fn split_package(text: &str) -> (&str, Option<&str>) {
    text.split_once('@').map_or((text, None), |(name, package)| (name, Some(package)))
}

fn declared_package(text: &str) -> Option<&str> {
    let mut header =
        text.lines().map(str::trim).filter(|line| !line.is_empty()).map_while(|it| it.strip_prefix('#'));
    header.find_map(|line| line.trim().strip_prefix("@package")).map(str::trim).filter(|it| *it != "_group_")
}

fn within(outer: &[String], package: &str) -> Vec<String> {
    let mut path = outer.to_vec();
    for name in package.split(['.', '/']) {
        match name {
            "_global_" => path.clear(),
            "" | "_here_" => {}
            name => path.push(name.to_owned()),
        }
    }
    path
}
