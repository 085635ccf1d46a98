//! Getting a job its share: at once, after a wait, or not at all.

use std::time::Duration;

use memfit_device::Size;
use memfit_launch::limit::{Booking, HeldSignals, RunError};
use memfit_ledger::{Blocked, Patience};

use crate::progress::Progress;
use crate::top::JobRow;

const QUEUE_POLL: Duration = Duration::from_millis(250);

pub fn admit(
    booking: &mut Booking,
    waits: bool,
    table: fn(&[JobRow]) -> String,
    signals: &HeldSignals,
    progress: &dyn Progress,
) -> Result<(), RunError> {
    let patience = if waits { Patience::Queue } else { Patience::None };
    let mut has_waited = false;
    while let Err(blocked) = booking.try_admit(patience)? {
        if !waits {
            let advice = "Lower --limit, or add --wait to wait for room.";
            return Err(RunError::Overbooked(format!("{}\n{advice}", describe(booking, &blocked, table))));
        }
        if !std::mem::replace(&mut has_waited, true) {
            progress.note(&format!("waiting, since {}", describe(booking, &blocked, table)));
        }
        signals.pause(QUEUE_POLL)?;
    }
    if has_waited {
        progress.note("there is room now; starting the job");
    }
    for (share, free) in booking.shortfalls() {
        progress.warn(&format!(
            "card {} has only {} free, so the job may run out before its limit; `memfit top` shows \
             what is used outside memfit",
            share.card.index,
            Size(free)
        ));
    }
    Ok(())
}

fn describe(booking: &Booking, blocked: &Blocked, table: fn(&[JobRow]) -> String) -> String {
    let share = &booking.cards[blocked.share];
    let (card, total) = (&share.card, share.card.card.total_bytes);
    let promised: u64 = blocked.jobs.iter().map(|job| job.limit_on(&card.uuid)).sum();
    format!(
        "a limit of {} would overbook card {} ({}), which has {} of {} left to promise:\n{}",
        Size(share.terms.limit_bytes.unwrap_or(0)),
        card.index,
        card.card.name,
        Size(total.saturating_sub(promised)),
        Size(total),
        table(&JobRow::all_on(&card.uuid, &blocked.jobs)).trim_end()
    )
}
