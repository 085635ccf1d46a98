//! Keeps tokens and passwords out of what memfit writes.
//!
//! In a command, a secret is the value of a name such as `--token` or `api_key`, or has a shape of its own, as a
//! password in an address does. In other text, such as a traceback, names mean nothing. There it has such a shape, or
//! is one that memfit's own command line or environment holds.

use std::ops::Range;
use std::sync::LazyLock;

use regex::Regex;

const HIDDEN: &str = "***";
/// A shorter value would be found in any text by chance.
const SHORTEST_KNOWN: usize = 6;

const SECRET_ENDINGS: &[&str] = &[
    "token",
    "secret",
    "password",
    "passwd",
    "pass",
    "passphrase",
    "apikey",
    "credential",
    "credentials",
    "auth",
    "authorization",
    "cookie",
    "sig",
    "signature",
    "sas",
    "dsn",
    "webhook",
    "key",
];
/// Before such an ending, these speak of a model's text or of a data set's columns.
const HARMLESS_STARTS: &[&str] = &[
    "bos", "cls", "eos", "mask", "pad", "sep", "stop", "unk", "max", "min", "num", "per", "forward", "image",
    "input", "label", "metric", "sort", "text",
];
const NO_VALUES: &[&str] = &["", "true", "false", "none", "null"];

fn compiled(pattern: &str) -> Regex {
    Regex::new(pattern).expect("the tests use every pattern")
}

/// A name with what leads to its value, as in `--name value`, `name=value` and `"name": "value"`.
static NAME: LazyLock<Regex> = LazyLock::new(|| {
    compiled(
        r#"(?-u)(?:--([A-Za-z][\w.-]*)\s+|([A-Za-z][\w.-]*)\\?["']?\s*[=:]\s*)(?i:(?:bearer|basic|token)\s+)?"#,
    )
});
static VALUE: LazyLock<Regex> = LazyLock::new(|| compiled(r#"^\\?(?:"([^"\\]*)|'([^']*)|([^ \t\n&;"']+))"#));
/// An address's password or lone user, and the tokens of Hugging Face, OpenAI, GitHub, GitLab, Slack, AWS and W&B.
static SHAPE: LazyLock<Regex> = LazyLock::new(|| {
    compiled(concat!(
        r"://(?:[^ \n/:@]*:([^ \n/]+)|([^ \n/:@]{20,}))@|",
        r"(?-u:\b((?:hf_|ghp_|gho_)[A-Za-z0-9]{24,}|(?:sk-|github_pat_|glpat-|xox[abp]-|wandb_v1_)[\w-]{20,}|AKIA[A-Z0-9]{16}))",
    ))
});

/// Longest first, since one may hold another.
static KNOWN: LazyLock<Vec<String>> = LazyLock::new(|| {
    let words: Vec<String> = std::env::args_os().map(|word| word.to_string_lossy().into_owned()).collect();
    let variables = std::env::vars_os().filter(|(name, _)| is_secret_name(&name.to_string_lossy()));
    let mut known: Vec<String> = (words.iter().zip(secrets_in(&words)))
        .flat_map(|(word, places)| places.into_iter().map(|place| word[place].to_owned()))
        .chain(variables.map(|(_, value)| value.to_string_lossy().into_owned()))
        .filter(|value| value.len() >= SHORTEST_KNOWN && !std::path::Path::new(value).exists())
        .collect();
    known.sort_by_key(|value| std::cmp::Reverse(value.len()));
    known
});

fn is_secret_name(name: &str) -> bool {
    let mut spaced = String::new();
    for letter in name.chars() {
        if letter.is_uppercase() && spaced.ends_with(char::is_lowercase) {
            spaced.push('_');
        }
        spaced.push(letter);
    }
    let spaced = spaced.to_lowercase();
    let mut parts = spaced.rsplit(['_', '-', '.']);
    parts.next().is_some_and(|last| SECRET_ENDINGS.contains(&last))
        && parts.next().is_none_or(|before| !HARMLESS_STARTS.contains(&before))
}

fn first_group(found: &regex::Captures) -> Option<Range<usize>> {
    found.iter().skip(1).flatten().next().map(|group| group.range())
}

fn shaped(text: &str) -> impl Iterator<Item = Range<usize>> {
    SHAPE.captures_iter(text).filter_map(|found| first_group(&found))
}

/// A word may be a whole script, as after `sh -c`.
fn named(word: &str) -> impl Iterator<Item = Range<usize>> {
    NAME.captures_iter(word).filter_map(|found| {
        let (name, start) = (first_group(&found)?, found.get_match().end());
        let is_one_setting =
            word[..name.start].chars().all(|it| "-+".contains(it)) && (name.start > 0 || !word.contains(' '));
        let value = if is_one_setting {
            0..word.len() - start
        } else {
            first_group(&VALUE.captures(&word[start..])?)?
        };
        is_secret_name(&word[name]).then(|| start + value.start..start + value.end)
    })
}

/// Where they are in each word.
fn secrets_in(words: &[String]) -> impl Iterator<Item = Vec<Range<usize>>> {
    let is_secret_flag =
        |word: &str| word.starts_with('-') && !word.contains(['=', ' ']) && is_secret_name(word);
    words.iter().enumerate().map(move |(index, word)| {
        let follows_flag = index > 0 && is_secret_flag(&words[index - 1]) && !word.starts_with("--");
        let places = follows_flag.then_some(0..word.len()).into_iter().chain(named(word)).chain(shaped(word));
        places.filter(|place| !NO_VALUES.contains(&&*word[place.clone()].to_lowercase())).collect()
    })
}

fn without(text: &str, mut places: Vec<Range<usize>>) -> String {
    places.sort_by_key(|place| place.start);
    let (mut shown, mut end) = (String::new(), 0);
    for place in places {
        if place.start >= end {
            shown.extend([&text[end..place.start], HIDDEN]);
        }
        end = end.max(place.end);
    }
    shown + &text[end..]
}

/// For what a job printed or raised.
pub fn hide(text: &str) -> String {
    let text = KNOWN.iter().fold(text.to_owned(), |text, secret| text.replace(secret, HIDDEN));
    without(&text, shaped(&text).collect())
}

pub fn hide_in_command(words: &[impl AsRef<std::ffi::OsStr>]) -> Vec<String> {
    let words: Vec<String> = words.iter().map(|word| word.as_ref().to_string_lossy().into_owned()).collect();
    words.iter().zip(secrets_in(&words)).map(|(word, places)| hide(&without(word, places))).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Bars part the words, and `‹›` marks what must go.
    fn hides(marked: &str) {
        let words: Vec<String> = marked.split('|').map(|word| word.replace(['‹', '›'], "")).collect();
        assert_eq!(hide_in_command(&words).join("|"), compiled("‹[^›]*›").replace_all(marked, HIDDEN));
    }

    #[test]
    fn a_secret_goes_however_it_is_passed() {
        [
            "python|a.py|--token|‹s3 cr,et›|--lr|3",
            "a|--hub_token=‹a b;c›|--wandb-api-key|‹-x9›|-password|‹é›|--accessToken|‹t›",
            "env|HF_TOKEN=‹x›|python|+logger.api_key=‹y&z›|--set|a.yaml:hub.token=‹z›",
            "sh|-c|HF_TOKEN=‹x› python a.py --token '‹y z›' --secret ‹w›; echo done",
            r#"python|-c|login(token="‹x›")|{"api_key": "‹y›", "lr": 1}"#,
            "curl|-H|Authorization: Bearer ‹x›|https://me:‹p@ss›@host/a?sig=‹y›&b=1",
            "a|--from|‹hf_abcdefghijklmnopqrstuvwxyzABCDEFGH›|https://‹0123456789abcdef01234›@host",
        ]
        .into_iter()
        .for_each(hides);
    }

    #[test]
    fn ordinary_arguments_stay() {
        hides(
            "python|a.py|--tokenizer|gpt2|--max-tokens|512|--pad_token|<pad>|--text_key|body|--use_auth_token|True",
        );
        hides("a|--token|--fast|git@host:a/b|ssh://git@host/a|hf_model_name_or_path=x|--keys|a|token=");
    }

    #[test]
    fn in_other_text_only_shapes_count() {
        let code = "token = tokens[0]\nKeyError: 'key'";
        assert_eq!(hide(&format!("{code} at https://a:b@c/d")), format!("{code} at https://a:***@c/d"));
    }
}
