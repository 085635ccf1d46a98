//! The batch search, fed with the segments and events of PyTorch's memory snapshots.

use memfit_analysis::search::in_process::{self, Block, Event, InProcess, Segment};
use memfit_analysis::search::{
    Allocator, Candidates, Driver, Ending, LARGEST_BATCH, Outcome, Runner, Seen, Trial,
};
use memfit_trace::TieBreak;
use pyo3::exceptions::PyValueError;
use pyo3::intern;
use pyo3::prelude::*;

fn segment(entry: &Bound<'_, PyAny>) -> PyResult<Segment> {
    let mut address: u64 = entry.get_item("address")?.extract()?;
    let mut blocks = Vec::new();
    for block in entry.get_item("blocks")?.try_iter()? {
        let block = block?;
        let bytes = block.get_item("size")?.extract()?;
        blocks.push(Block { address, bytes, live: block.get_item("state")?.ne("inactive")? });
        address += bytes;
    }
    let small = entry.get_item("segment_type")?.eq("small")?;
    Ok(Segment { stream: entry.get_item("stream")?.extract()?, small, blocks })
}

fn segments(entries: &Bound<'_, PyAny>) -> PyResult<Vec<Segment>> {
    entries.try_iter()?.map(|entry| segment(&entry?)).collect()
}

fn event(entry: &Bound<'_, PyAny>) -> PyResult<Option<Event>> {
    let number = |key: &str| entry.get_item(key)?.extract::<u64>();
    Ok(match entry.get_item(intern!(entry.py(), "action"))?.extract::<String>()?.as_str() {
        "alloc" => Some(Event::Allocate {
            address: number("addr")?,
            bytes: number("size")?,
            stream: number("stream")?,
        }),
        "free_completed" => Some(Event::Free { address: number("addr")? }),
        "segment_alloc" | "segment_map" => Some(Event::Grow),
        "segment_free" | "segment_unmap" => Some(Event::Shrink),
        _ => None,
    })
}

#[pyclass(frozen)]
pub struct History(in_process::History);

#[pymethods]
impl History {
    #[new]
    fn new(
        before: &Bound<'_, PyAny>,
        events: &Bound<'_, PyAny>,
        expandable: bool,
        oldest_segment_first: bool,
        was_full: bool,
    ) -> PyResult<Self> {
        let events = events.try_iter()?.filter_map(|entry| entry.and_then(|entry| event(&entry)).transpose());
        Ok(Self(in_process::History {
            segments: segments(before)?,
            events: events.collect::<PyResult<_>>()?,
            expandable,
            tie_break: if oldest_segment_first { TieBreak::OldestSegment } else { TieBreak::LowestAddress },
            was_full,
        }))
    }

    fn needed_bytes(&self, python: Python<'_>) -> u64 {
        python.detach(|| in_process::needed_bytes(&self.0))
    }
}

/// Calls the Python side's function for each trial. It gives the peak, or `None` if the step ran out, and the history.
struct Steps<'a, 'py> {
    run: &'a Bound<'py, PyAny>,
    process: &'a InProcess,
    trials: &'a mut Vec<(u64, bool)>,
}

impl Runner for Steps<'_, '_> {
    type Run = ();
    type Error = PyErr;

    fn run(&mut self, trial: Trial, _ahead: &[Trial]) -> PyResult<(Seen, ())> {
        let (peak_bytes, history): (Option<u64>, Option<Py<History>>) =
            self.run.call1((trial.size,))?.extract()?;
        let (process, history) = (self.process, history.as_ref().map(|history| &history.get().0));
        let seen = self.run.py().detach(|| process.seen(peak_bytes, history));
        self.trials.push((trial.size, seen.ending == Ending::Fitted));
        Ok((seen, ()))
    }
}

#[pyclass]
pub struct Search {
    driver: Driver<()>,
    process: InProcess,
    /// Each size tried, and whether it fitted.
    #[pyo3(get)]
    trials: Vec<(u64, bool)>,
}

#[pymethods]
impl Search {
    #[new]
    fn new(
        min: u64,
        max: Option<u64>,
        multiple_of: u64,
        effective: Option<u64>,
        budget_bytes: u64,
        cached: &Bound<'_, PyAny>,
    ) -> PyResult<Self> {
        let max = max.or(effective).unwrap_or(LARGEST_BATCH);
        let none = format!("no batch size from {min} to {max} is a multiple of {multiple_of}");
        let Some(mut candidates) = Candidates::new(min, max, multiple_of) else {
            return Err(PyValueError::new_err(format!("{none}; change min_size, max_size or multiple_of")));
        };
        if let Some(each) = effective {
            candidates = candidates.dividing(each).ok_or_else(|| {
                PyValueError::new_err(format!(
                    "{none} and divides {each}; change them or effective_batch_size"
                ))
            })?;
        }
        Ok(Self {
            driver: Driver::new(candidates, budget_bytes, Allocator::Caching),
            process: InProcess { budget_bytes, cached: segments(cached)? },
            trials: Vec::new(),
        })
    }

    /// Why the search is over, and its answer.
    fn largest(&mut self, run: &Bound<'_, PyAny>) -> PyResult<(&'static str, u64)> {
        let max = self.driver.candidates().max();
        Ok(
            match self.driver.search(&mut Steps { run, process: &self.process, trials: &mut self.trials })? {
                Outcome::Largest(size) | Outcome::ReachedMax(size) => ("found", size),
                Outcome::StoppedGrowing(size) | Outcome::Ignored(size) if size == max => ("found", size),
                // Memory that does not grow leaves nothing to find, unless the user has set a maximum.
                Outcome::StoppedGrowing(_) | Outcome::Ignored(_) if max < LARGEST_BATCH / 2 => {
                    self.driver.begin_with(&[max]);
                    return self.largest(run);
                }
                Outcome::StoppedGrowing(size) => ("stopped-growing", size),
                Outcome::Ignored(size) => ("ignored", size),
                Outcome::NothingFits | Outcome::Failed => ("nothing-fits", 0),
            },
        )
    }

    fn settle_at_or_below(&mut self, size: u64) {
        self.driver.settle_at_or_below(size);
    }
}
