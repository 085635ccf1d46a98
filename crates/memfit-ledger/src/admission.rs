//! Admission without a lock, since a lock can be held for ever.
//!
//! A job writes its claim first and reads the others' after, so of two that race at least one sees the other.
//! Two that see each other both step back, and try again after a random time.

use std::time::{Duration, Instant};
use std::{io, thread};

use crate::record::LAPSE;
use crate::{Entry, Job, State, files};

/// Long enough for the claim of a stopped process to lapse.
const LONGEST_RACE: Duration = LAPSE.saturating_mul(3);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Patience {
    /// Takes any room that is there now.
    None,
    /// Leaves room for the jobs that have waited longer, and joins their queue.
    Queue,
}

/// Why a job was not admitted.
#[derive(Debug)]
pub struct Blocked {
    /// Which of the job's shares does not fit.
    pub share: usize,
    /// The jobs in its way, oldest first.
    pub jobs: Vec<Job>,
}

impl Entry {
    /// Admits the job if each share that it books fits beside the others. `totals` go with its shares.
    ///
    /// With [`Patience::Queue`], call it again within a second to keep the place in the queue.
    pub fn try_admit(&mut self, totals: &[u64], patience: Patience) -> io::Result<Result<(), Blocked>> {
        let resting = if patience == Patience::Queue { State::Waiting } else { State::Idle };
        let (started, mut longest_pause) = (Instant::now(), 1000);
        loop {
            // Looking before claiming keeps a job that cannot fit out of the others' way.
            if let Some(blocked) = self.blocked(totals, patience, false) {
                self.set_state(resting)?;
                return Ok(Err(blocked));
            }
            self.heal()?;
            let claimed = Instant::now();
            self.set_state(State::Claiming)?;
            let rivals = self.blocked(totals, patience, true);
            if rivals.is_none() {
                self.set_state(State::Running)?;
                // If we were held up for longer, others may have taken the claim for lapsed.
                if claimed.elapsed() < LAPSE * 2 / 3 {
                    return Ok(Ok(()));
                }
            }
            self.set_state(resting)?;
            if started.elapsed() > LONGEST_RACE {
                if let Some(blocked) = rivals {
                    return Ok(Err(blocked));
                }
                // A second slow pass is no accident.
                if longest_pause > 1000 {
                    return Err(io::Error::other("reading it takes too long"));
                }
            }
            thread::sleep(Duration::from_micros(files::random_id()? % longest_pause));
            longest_pause = (longest_pause * 2).min(200_000);
        }
    }

    fn blocked(&self, totals: &[u64], patience: Patience, count_claims: bool) -> Option<Blocked> {
        let mut jobs = self.ledger.jobs();
        let own_turn = (self.record.started_milliseconds, self.id);
        jobs.retain(|job| {
            let is_ahead =
                patience == Patience::Queue && (job.record.started_milliseconds, job.id) < own_turn;
            let counts = match job.state {
                State::Running => true,
                State::Claiming => count_claims || is_ahead,
                State::Waiting => is_ahead,
                State::Idle => false,
            };
            counts && (job.id, job.user) != (self.id, files::own_user())
        });
        self.record.shares.iter().zip(totals).enumerate().find_map(|(index, (share, &total))| {
            let wanted = share.limit_bytes.filter(|_| share.is_booked)?;
            // No admitted job has more than the card, so such an entry is damaged.
            let others = jobs.iter().filter(|job| (1..=total).contains(&job.limit_on(&share.card)));
            let booked =
                others.clone().fold(wanted, |sum, job| sum.saturating_add(job.limit_on(&share.card)));
            (booked > total).then(|| Blocked { share: index, jobs: others.cloned().collect() })
        })
    }
}
