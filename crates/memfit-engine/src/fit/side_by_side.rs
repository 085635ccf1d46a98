//! Asks several questions at the same time.

use std::sync::{Mutex, PoisonError};
use std::thread;

use memfit_launch::Trials;

use crate::failure::{Failure, Fault};
use crate::job::with_latest;

/// The results in order. No further question is begun once one has failed for a reason other than the job's own.
pub fn side_by_side<Item: Send, T: Send>(
    questions: Vec<(Trials, Item)>,
    ask: impl Fn(&mut Trials, Item) -> Result<T, Failure> + Sync,
) -> Vec<Result<T, Failure>> {
    let threads = questions.first().map_or(0, |(trials, _)| trials.lanes()).min(questions.len());
    let queue = Mutex::new(questions.into_iter().enumerate());
    let queue = || queue.lock().unwrap_or_else(PoisonError::into_inner);
    let work = || {
        let answer = |(place, (mut trials, item))| {
            let result =
                ask(&mut trials, item).map_err(|failure| with_latest(failure, &trials.latest_caveats));
            if result.as_ref().is_err_and(|failure| failure.fault != Fault::JobFailed) {
                queue().by_ref().for_each(drop);
            }
            (place, result)
        };
        std::iter::from_fn(|| queue().next()).map(answer).collect::<Vec<_>>()
    };
    let mut results = thread::scope(|scope| {
        let others: Vec<_> = (1..threads).map(|_| scope.spawn(work)).collect();
        let mut results = work();
        for other in others {
            results.extend(other.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)));
        }
        results
    });
    results.sort_by_key(|(place, _)| *place);
    results.into_iter().map(|(_, result)| result).collect()
}
