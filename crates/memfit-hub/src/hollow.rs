//! Which parts of a file are fetched, and the sparse file that is made of them.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use serde::{Deserialize, Serialize};

use crate::client::{CONNECTIONS, Source};
use crate::{Error, Result, safetensors, torch_archive};

const PYTORCH_ENDINGS: &[&str] = &["bin", "ckpt", "pt", "pth"];
const OTHER_WEIGHTS_ENDINGS: &[&str] =
    &["gguf", "h5", "mlmodel", "msgpack", "nemo", "npz", "onnx", "onnx_data", "ot", "pdparams", "tflite"];
/// Files up to these sizes are fetched whole: of weights, and others. The largest tokenizers have 35 MB.
const WHOLE_BYTES: (u64, u64) = (1 << 20, 64 << 20);
/// A gap this small costs less than another request.
const GAP_BYTES: u64 = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Form {
    Whole,
    /// It loads, and large tensors are zeros.
    Hollow,
    /// Of a format that memfit cannot read in part. Jobs often download such files and never open them.
    Blank,
}

/// Where the fetched bytes belong.
#[derive(Debug, Serialize, Deserialize)]
pub struct Layout {
    pub form: Form,
    size: u64,
    parts: Vec<Range<u64>>,
}

impl Layout {
    pub fn write(&self, mut bytes: &[u8], file: &File) -> io::Result<()> {
        file.set_len(self.size)?;
        for part in &self.parts {
            let here =
                bytes.split_off(..(part.end - part.start) as usize).ok_or(io::ErrorKind::InvalidData)?;
            file.write_all_at(here, part.start)?;
        }
        Ok(())
    }
}

pub fn fetch(name: &str, file: &dyn Source) -> Result<(Layout, Vec<u8>)> {
    let (size, ending) = (file.size(), name.rsplit_once('.').map_or("", |(_, ending)| ending));
    let is_pytorch = PYTORCH_ENDINGS.contains(&ending);
    let is_weights = is_pytorch || ending == "safetensors" || OTHER_WEIGHTS_ENDINGS.contains(&ending);
    let mut fetching = Fetching { file, parts: Vec::new() };
    let form = if size <= if is_weights { WHOLE_BYTES.0 } else { WHOLE_BYTES.1 } {
        fetching.get(0..size)?;
        Form::Whole
    } else if ending == "safetensors" {
        safetensors::fetch(&mut fetching)?;
        Form::Hollow
    } else if is_pytorch && torch_archive::fetch(&mut fetching)? {
        Form::Hollow
    } else {
        fetching.parts.clear();
        Form::Blank
    };
    let parts = fetching.parts.iter().map(|(start, bytes)| *start..start + bytes.len() as u64).collect();
    Ok((Layout { form, size, parts }, fetching.parts.into_iter().flat_map(|(_, bytes)| bytes).collect()))
}

/// A file, and the parts of it that have been read so far.
pub struct Fetching<'a> {
    file: &'a dyn Source,
    parts: Vec<(u64, Vec<u8>)>,
}

impl Fetching<'_> {
    pub fn size(&self) -> u64 {
        self.file.size()
    }

    /// The range is cut at the file's end.
    pub fn get(&mut self, range: Range<u64>) -> Result<&[u8]> {
        let range = range.start..range.end.min(self.size());
        if range.is_empty() {
            return Ok(&[]);
        }
        let index = if let Some(index) = self.holding(&range) {
            index
        } else {
            self.parts.push((range.start, self.file.read(range.clone())?));
            self.parts.len() - 1
        };
        let (start, bytes) = &self.parts[index];
        Ok(&bytes[(range.start - start) as usize..(range.end - start) as usize])
    }

    /// Reads many parts side by side. They lie within the file.
    pub fn get_all(&mut self, mut ranges: Vec<Range<u64>>) -> Result<()> {
        ranges.retain(|range| self.holding(range).is_none());
        let (ranges, file) = (joined(ranges), self.file);
        let read = |share: &[Range<u64>]| -> Result<Vec<_>> {
            share.iter().map(|range| Ok((range.start, file.read(range.clone())?))).collect()
        };
        std::thread::scope(|scope| {
            let shares = ranges.chunks(ranges.len().div_ceil(CONNECTIONS).max(1));
            let readers: Vec<_> = shares.map(|share| scope.spawn(move || read(share))).collect();
            for reader in readers {
                self.parts.extend(reader.join().map_err(|_| Error::Unusable("a reader failed".into()))??);
            }
            Ok(())
        })
    }

    fn holding(&self, range: &Range<u64>) -> Option<usize> {
        self.parts
            .iter()
            .position(|(start, it)| *start <= range.start && range.end <= start + it.len() as u64)
    }
}

/// In order, with neighbours made one.
pub fn joined(mut ranges: Vec<Range<u64>>) -> Vec<Range<u64>> {
    ranges.retain(|range| !range.is_empty());
    ranges.sort_by_key(|range| range.start);
    ranges.dedup_by(|next, kept| {
        let is_near = next.start <= kept.end + GAP_BYTES;
        if is_near {
            kept.end = kept.end.max(next.end);
        }
        is_near
    });
    ranges
}

#[cfg(test)]
pub mod tests {
    use super::*;

    /// The hollow file's bytes, and how many were fetched.
    pub fn hollowed(name: &str, real: &Vec<u8>) -> Result<(Form, Vec<u8>, usize)> {
        let (layout, fetched) = fetch(name, real)?;
        let file = tempfile::NamedTempFile::new()?;
        layout.write(&fetched, file.as_file())?;
        Ok((layout.form, std::fs::read(file.path())?, fetched.len()))
    }

    #[test]
    fn weights_that_cannot_be_read_in_part_are_blank_and_other_files_whole() {
        let real = vec![7; 2 << 20];
        for name in ["model.onnx", "legacy/pytorch_model.bin"] {
            assert!(hollowed(name, &real).unwrap() == (Form::Blank, vec![0; real.len()], 0));
        }
        assert!(hollowed("tokenizer.json", &real).unwrap() == (Form::Whole, real.clone(), real.len()));
        assert_eq!(hollowed("__init__.py", &Vec::new()).unwrap(), (Form::Whole, Vec::new(), 0));
    }
}
