//! Gathers each writer's lines into one squeezed text, and keeps the best message found in any.
//! Squeezed text is lower case, and has only letters, digits and the punctuation that parts figures.

use std::collections::HashMap;

use memchr::memmem::Finder;

use crate::lines::{self, Encoding};
use crate::prefix;
use crate::wordings::{self, Message, Reading, WORDINGS};

/// How far a message can reach on either side of its first words.
const BEFORE: usize = 256;
const AFTER: usize = 4096;
/// Text is searched and dropped in pieces of this size, so a log of any length takes little memory.
const PIECE: usize = 1 << 15;
const MOST_WRITERS: usize = 2048;
const HOST_SIGNS: [&str; 7] =
    ["oomkill", "killedbysignal", "sigkill", "exitcode137", "exitcode:9)", "std::badalloc", "memoryerror"];

#[derive(Default)]
pub struct Found {
    pub best: Option<Message>,
    /// Of messages as informative as the best.
    pub count: u64,
    pub lacked_host_memory: bool,
}

impl Found {
    fn offer(&mut self, message: Message) {
        // Summaries repeat a message and cut it short.
        if let Some(best) = &mut self.best
            && best.weight() == message.weight()
            && best.requested == message.requested
            && best.total.is_some() != message.total.is_some()
        {
            if message.total.is_some() {
                *best = message;
            }
            return;
        }
        let best = self.best.as_ref().map(|best| (best.weight(), best.line));
        match best {
            Some((weight, _)) if message.weight() < weight => return,
            Some((weight, _)) if message.weight() == weight => self.count += 1,
            _ => self.count = 1,
        }
        if Some((message.weight(), message.line)) >= best {
            self.best = Some(message);
        }
    }
}

#[derive(Default)]
struct Writer {
    text: String,
    /// Where each line starts in `text`, and its number.
    lines: Vec<(usize, u64)>,
    searched: usize,
    /// The latest message, to which later ones may add figures.
    open: Option<Message>,
}

impl Writer {
    fn push(&mut self, line: &str, number: u64) {
        let start = self.text.len();
        for byte in line.bytes() {
            if byte.is_ascii_alphanumeric() || b".,;:()[]/".contains(&byte) {
                self.text.push(char::from(byte.to_ascii_lowercase()));
            }
        }
        if self.text.len() > start {
            self.lines.push((start, number));
        }
    }

    /// Reads the messages that start before `end`.
    fn search(&mut self, end: usize, finders: &[Finder], found: &mut Found) {
        let text = &self.text;
        let mut starts: Vec<(usize, usize)> = Vec::new();
        for (wording, finder) in finders[..WORDINGS.len()].iter().enumerate() {
            let hits = finder.find_iter(&text.as_bytes()[self.searched..]);
            starts.extend(hits.map(|offset| (self.searched + offset, wording)));
        }
        starts.sort_unstable();
        for (index, &(start, wording)) in starts.iter().enumerate().take_while(|(_, hit)| hit.0 < end) {
            let (words, read) = WORDINGS[wording];
            let from = start + words.len();
            let next = starts[index + 1..].iter().map(|hit| hit.0).find(|&next| next >= from);
            let to = next.unwrap_or(text.len()).min(from + AFTER);
            let reading = Reading {
                before: &text[start.saturating_sub(BEFORE)..start],
                after: &text[from..to],
                onward: &text[from..],
            };
            let Some(mut message) = read(reading) else { continue };
            message.line = self.lines[self.lines.partition_point(|line| line.0 <= start) - 1].1;
            if !self.open.as_mut().is_some_and(|open| wordings::merge(open, &message))
                && let Some(finished) = self.open.replace(message)
            {
                found.offer(finished);
            }
        }
        found.lacked_host_memory = found.lacked_host_memory
            || finders[WORDINGS.len()..].iter().any(|finder| finder.find(text.as_bytes()).is_some());

        let dropped = end.saturating_sub(BEFORE);
        self.text.drain(..dropped);
        self.lines.drain(..self.lines.partition_point(|line| line.0 <= dropped).saturating_sub(1));
        for line in &mut self.lines {
            line.0 = line.0.saturating_sub(dropped);
        }
        self.searched = end - dropped;
    }
}

pub fn scan(log: &[u8], encoding: Encoding) -> Found {
    let finders: Vec<_> =
        WORDINGS.iter().map(|wording| wording.0).chain(HOST_SIGNS).map(Finder::new).collect();
    let mut found = Found::default();
    let mut writers = vec![Writer::default()];
    let mut known: HashMap<String, usize> = HashMap::new();
    let (mut name, mut previous, mut current) = (String::new(), String::new(), 0);
    lines::for_each(log, encoding, |line, number| {
        let text = prefix::strip(line, writers[current].text.ends_with("shape"), &mut name);
        // A line with no name continues the one above it.
        if let Some(&writer) = known.get(&name) {
            current = writer;
        } else if !name.is_empty() && writers.len() < MOST_WRITERS {
            current = writers.len();
            writers.push(Writer::default());
            known.insert(name.clone(), current);
        }
        found.lacked_host_memory |= text.ends_with("Killed") || text.starts_with("Killed");
        let writer = &mut writers[current];
        if prefix::is_from_jax(line, text) {
            writer.push("jax", number);
        }
        writer.push(&text[prefix::repeated(text, &previous)..], number);
        text.clone_into(&mut previous);
        if writer.text.len() > PIECE {
            writer.search(writer.text.len() - AFTER, &finders, &mut found);
        }
    });
    for mut writer in writers {
        writer.search(writer.text.len(), &finders, &mut found);
        if let Some(message) = writer.open {
            found.offer(message);
        }
    }
    found
}
