//! The four files that `_probe/explain/journal.py` writes for each process.
//!
//! - `.json`: the [`Header`].
//! - `.events`: four 64-bit words for each allocator event. See `devices`.
//! - `.marks`: for each [`Mark`], `kind | count << 8`, a position, two numbers and `count` tagged addresses.
//! - `.scans`: a line of JSON for each mark of the kind [`Kind::Scan`].

use std::fs;
use std::ops::Range;
use std::path::{Path, PathBuf};

use memfit_trace::Segment;
use serde::Deserialize;

use crate::Error;

/// A position among the marks. It is the recording's clock.
pub type Tick = u32;

#[derive(Debug, Deserialize)]
pub struct Header {
    pub framework: String,
    pub on_cuda: bool,
    pub completed: bool,
    /// The last position, as the allocator counted it.
    pub position: u64,
    pub saw_every_object: bool,
    pub stacks: Vec<Vec<Line>>,
    /// The first stands for no module.
    pub modules: Vec<String>,
    pub labels: Vec<Label>,
    /// What was left at the end, each with its device.
    pub segments: Vec<(u8, Segment)>,
    pub blocks: Vec<Block>,
}

#[derive(Debug, Deserialize)]
pub struct Line {
    pub file: String,
    pub line: u32,
    pub function: String,
    pub is_users: bool,
}

#[derive(Clone, Copy, Debug, Deserialize)]
pub struct Block {
    pub device: u8,
    pub address: u64,
    pub bytes: u64,
    pub block_bytes: u64,
    pub stream: u64,
}

/// What the job was doing during a span.
#[derive(Clone, Copy, Debug, Default, Deserialize)]
pub struct Label {
    pub stack: u32,
    /// The stack of the call into the model. Outside a model it is `stack`.
    pub site: u32,
    pub module: u32,
    activity: u8,
}

impl Label {
    pub fn is_backward(self) -> bool {
        self.activity == 1
    }

    pub fn is_optimizer(self) -> bool {
        self.activity == 2
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// Operators on one line, in one module. The sequence is autograd's next number at its
    /// last operator, or in backward the number of the node that ran.
    Span {
        label: u32,
        sequence: u64,
    },
    /// A call into a model from outside any.
    Call {
        label: u32,
        trains: bool,
    },
    Backward,
    BackwardEnd,
    Optimizer,
    /// Of several optimizers' steps in one round, one counts.
    Step {
        counts: bool,
    },
    Scan,
}

#[derive(Clone, Debug)]
pub struct Mark {
    pub kind: Kind,
    /// How many allocations came before it on the GPUs, or how many events on the host.
    pub position: u64,
    tagged: Range<usize>,
}

/// What a mark says of an address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tag {
    Read,
    Written,
    /// Read by `cat`.
    Joined,
    /// Written by `cat`.
    Joint,
    Uploaded,
    Loaded,
    Input,
    Parameter,
    Buffer,
    Gradient,
    State,
    BuildsGraph,
}

impl Tag {
    const ALL: [Self; 12] = [
        Self::Read,
        Self::Written,
        Self::Joined,
        Self::Joint,
        Self::Uploaded,
        Self::Loaded,
        Self::Input,
        Self::Parameter,
        Self::Buffer,
        Self::Gradient,
        Self::State,
        Self::BuildsGraph,
    ];
}

/// The references from the job's variables to its tensors, at one moment.
#[derive(Debug, Deserialize)]
pub struct Scan {
    /// Each comes after its parent.
    pub nodes: Vec<Node>,
    pub holdings: Vec<Holding>,
}

#[derive(Debug, Deserialize)]
pub struct Node {
    pub parent: Option<usize>,
    /// What follows the parent's name. Text that opens with `=` is a whole name.
    pub text: String,
    pub nature: Nature,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Nature {
    Exception,
    Hook,
    Cycle,
    /// A deque with a `maxlen`.
    Bounded,
    #[serde(other)]
    Plain,
}

/// A tensor that a node refers to.
#[derive(Clone, Copy, Debug, Deserialize)]
pub struct Holding {
    pub node: usize,
    /// Of its storage, and of its own first element.
    pub address: u64,
    pub start: u64,
    pub bytes: u64,
    /// The model or optimizer whose own state it is, or 0.
    pub family: u64,
    /// The sequence numbers of the oldest and newest autograd nodes that it keeps alive.
    pub graph: Option<(u64, u64)>,
    /// For a tensor in host RAM beside a GPU job: the stack that copied it to the GPU.
    pub uploaded_at: Option<u32>,
}

pub struct Recording {
    pub header: Header,
    pub events: Vec<u8>,
    pub marks: Vec<Mark>,
    pub scans: Vec<Scan>,
    words: Vec<u8>,
}

/// The headers in a folder.
pub fn find(folder: &Path) -> Result<Vec<PathBuf>, Error> {
    let entries = fs::read_dir(folder).map_err(|source| Error::Unreadable { path: folder.into(), source })?;
    let mut paths: Vec<PathBuf> = (entries.flatten())
        .filter(|entry| entry.file_name().to_string_lossy().starts_with("recording-"))
        .map(|entry| entry.path())
        .filter(|path| path.extension().is_some_and(|extension| extension == "json"))
        .collect();
    paths.sort();
    Ok(paths)
}

impl Recording {
    pub fn read(header_path: &Path) -> Result<Self, Error> {
        let part = |extension| {
            let path = header_path.with_extension(extension);
            fs::read(&path).map_err(|source| Error::Unreadable { path, source })
        };
        let damaged = |reason: String| Error::Damaged { path: header_path.to_owned(), reason };
        let header = serde_json::from_slice(&part("json")?).map_err(|error| damaged(error.to_string()))?;
        let scans = serde_json::Deserializer::from_slice(&part("scans")?)
            .into_iter()
            .collect::<Result<_, _>>()
            .map_err(|error| damaged(error.to_string()))?;
        let words = part("marks")?;
        let marks = parse_marks(&words).ok_or_else(|| damaged("a mark is cut short or unknown".into()))?;
        let recording = Self { header, events: part("events")?, marks, scans, words };
        if recording.is_coherent() { Ok(recording) } else { Err(damaged("its parts do not match".into())) }
    }

    pub fn tagged(&self, mark: &Mark) -> impl Iterator<Item = (Tag, u64)> {
        self.words[mark.tagged.clone()].as_chunks().0.iter().filter_map(|bytes| {
            let word = u64::from_le_bytes(*bytes);
            Some((*Tag::ALL.get((word >> 56) as usize)?, word & (u64::MAX >> 8)))
        })
    }

    pub fn label(&self, number: u32) -> Label {
        self.header.labels[number as usize]
    }

    /// The innermost of the user's lines in a stack, or failing that the library's.
    pub fn line(&self, stack: u32) -> Option<&Line> {
        let lines = self.header.stacks.get(stack as usize)?;
        lines.iter().find(|line| line.is_users).or(lines.first())
    }

    /// Whether every number that is used as an index is in range.
    fn is_coherent(&self) -> bool {
        let Header { stacks, modules, labels, .. } = &self.header;
        let label_is_valid = |label: &Label| {
            (label.stack.max(label.site) as usize) < stacks.len() && (label.module as usize) < modules.len()
        };
        let mark_is_valid = |mark: &Mark| match mark.kind {
            Kind::Span { label, .. } | Kind::Call { label, .. } => (label as usize) < labels.len(),
            _ => true,
        };
        let scan_is_valid = |scan: &Scan| {
            scan.nodes.iter().enumerate().all(|(place, node)| node.parent.is_none_or(|parent| parent < place))
                && scan.holdings.iter().all(|holding| holding.node < scan.nodes.len())
        };
        !labels.is_empty()
            && labels.iter().all(label_is_valid)
            && self.marks.iter().all(mark_is_valid)
            && self.scans.iter().all(scan_is_valid)
            && self.marks.iter().filter(|mark| mark.kind == Kind::Scan).count() == self.scans.len()
    }
}

fn parse_marks(bytes: &[u8]) -> Option<Vec<Mark>> {
    let (words, rest) = bytes.as_chunks::<8>();
    let mut marks = Vec::new();
    let mut place = 0;
    while place < words.len() {
        let [head, position, first, second] = words.get(place..)?.first_chunk()?.map(u64::from_le_bytes);
        let kind = match head & 0xff {
            0 => Kind::Span { label: first as u32, sequence: second },
            1 => Kind::Call { label: first as u32, trains: second != 0 },
            2 => Kind::Backward,
            3 => Kind::BackwardEnd,
            4 => Kind::Optimizer,
            5 => Kind::Step { counts: first != 0 },
            6 => Kind::Scan,
            _ => return None,
        };
        let start = place + 4;
        place = start + (head >> 8) as usize;
        marks.push(Mark { kind, position, tagged: start * 8..place * 8 });
    }
    (place == words.len() && rest.is_empty()).then_some(marks)
}
