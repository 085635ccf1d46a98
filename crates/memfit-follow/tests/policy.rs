//! The follower on invented jobs, with no Python.

use memfit_follow::{Event, Follower, Kind, Obstacle, Order, Reading, Why};
use memfit_protocol::{Cuts, Follow, Horizon, TrialSettings};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

const MIB: u64 = 1 << 20;
const ROOM: u64 = 1024 * MIB;

fn settings(whole: bool) -> TrialSettings {
    let follow = Follow {
        whole,
        skips: true,
        checks: false,
        stand_ins: true,
        without_outliers: false,
        effort: 1.0,
        room_bytes: Some(ROOM),
    };
    TrialSettings { steps: Some(5), cuts: Cuts::All, follow: Some(follow), ..TrialSettings::default() }
}

/// Its allocator takes segments as it needs them, and keeps them.
struct Job {
    follower: Follower,
    now: Reading,
    /// The share of the run that its loops say is done.
    done: Option<f64>,
    orders: Vec<Order>,
}

impl Job {
    fn new(settings: TrialSettings) -> Self {
        Self { follower: Follower::new(settings), now: Reading::default(), done: None, orders: Vec::new() }
    }

    fn take(&mut self, bytes: u64) {
        let now = &mut self.now;
        (now.ever, now.allocations) = (now.ever + bytes, now.allocations + 100);
        now.peak = now.peak.max(now.live + bytes);
        now.reserved = now.reserved.max(now.peak.next_multiple_of(2 * MIB));
    }

    /// A call that needs `bytes` if it runs.
    fn call(&mut self, inputs: u64, bytes: u64, event: Event) -> Option<Why> {
        self.follower.progress.on_call(1, false, false);
        let why = self.follower.decide(Event { site: 1, inputs, reading: self.now, ..event });
        while let Some(order) = self.follower.order(Kind::Call) {
            if order != Order::Look {
                self.orders.push(order);
                break;
            }
            self.follower.note_share_done(self.done);
        }
        if why.is_some() {
            let start = self.now;
            self.take(bytes);
            assert!(self.follower.note_run(inputs, start, self.now, None));
        }
        why
    }

    fn plain(&mut self, inputs: u64, bytes: u64) -> Option<Why> {
        self.call(inputs, bytes, Event::default())
    }

    fn settled() -> Self {
        let mut job = Self::new(settings(true));
        while job.plain(1, 100 * MIB).is_some() {}
        job
    }
}

#[test]
fn a_call_is_skipped_once_it_has_run_twice_in_the_same_segments() {
    let mut job = Job::new(settings(true));
    let reasons: Vec<_> = (0..5).map(|_| job.plain(1, 100 * MIB)).collect();
    assert_eq!(reasons, [Some(Why::NewInputs), Some(Why::NewSegments), Some(Why::Unconfirmed), None, None]);
}

#[test]
fn each_kind_of_news_has_its_reason() {
    assert_eq!(Job::settled().plain(2, MIB), Some(Why::NewInputs));
    let mut job = Job::settled();
    job.now.live += 2 * MIB;
    assert_eq!(job.plain(1, 100 * MIB), Some(Why::MoreInUse));
    let mut job = Job::settled();
    job.take(MIB);
    assert_eq!(job.call(1, 100 * MIB, Event { was_lacking: true, ..Event::default() }), Some(Why::OwnLines));
    assert!(job.follower.is_surprised);
    let mut job = Job::settled();
    job.follower.foreseen = vec![[job.follower.events + 2; 2]];
    assert_eq!([0; 3].map(|_| job.plain(1, 100 * MIB)), [None, Some(Why::Foreseen), None]);
    let drawing = Event { obstacle: Some(Obstacle::Draws), ..Event::default() };
    assert_eq!(Job::settled().call(1, 100 * MIB, drawing), Some(Why::Cannot(Obstacle::Draws)));
}

#[test]
fn a_call_runs_until_the_blocks_come_round_to_the_same_places() {
    let mut job = Job::new(settings(true));
    let mut runs = 0;
    while job.follower.decide(Event { inputs: 1, ..Event::default() }).is_some() {
        job.follower.note_layout(runs % 7, 0.0);
        job.follower.note_run(1, job.now, job.now, None);
        runs += 1;
    }
    assert_eq!(runs, 8);
}

#[test]
fn blocks_that_never_come_round_end_with_the_allowance() {
    let mut job = Job::new(settings(true));
    let mut runs = 0;
    while job.follower.decide(Event { inputs: 1, ..Event::default() }).is_some() {
        job.follower.note_layout(runs, 4000.0);
        job.follower.note_run(1, job.now, job.now, None);
        runs += 1;
    }
    assert!((100..=120).contains(&runs) && !job.follower.bounds().has_allowance(), "{runs}");
}

#[test]
fn checking_runs_everything_and_catches_a_skip_that_would_be_wrong() {
    let checked = settings(true).follow.map(|follow| Follow { checks: true, ..follow });
    let mut job = Job::new(TrialSettings { follow: checked, ..settings(true) });
    assert!((0..20).all(|_| job.plain(1, 100 * MIB).is_some()));
    assert!(job.follower.decide(Event { inputs: 1, reading: job.now, ..Event::default() }).is_some());
    let start = job.now;
    job.take(50 * MIB);
    assert!(!job.follower.note_run(1, start, job.now, None));
}

#[test]
fn growth_is_measured_and_stops_where_its_container_does() {
    let mut job = Job::settled();
    for _ in 0..200 {
        job.now.live += 4096;
        job.plain(1, 100 * MIB);
    }
    assert_eq!(job.follower.growth(true).map(|rate| rate.bytes_a_visit.round() as u64), Some(4096));
    for _ in 0..5 {
        job.plain(1, 100 * MIB);
    }
    assert_eq!(job.follower.growth(true), None);
}

#[test]
fn a_call_that_leaks_only_when_it_runs_is_hardly_skipped() {
    let mut job = Job::new(settings(true));
    job.take(500 * MIB);
    for _ in 0..1000 {
        job.now.live += if job.plain(1, 100 * MIB).is_some() { 4096 } else { 0 };
    }
    assert!(job.now.live >= 990 * 4096, "{}", job.now.live / 4096);
}

#[test]
fn a_run_that_is_out_of_reach_is_given_up_early_and_one_within_reach_is_not() {
    let calls_made = |total: u32| {
        let mut job = Job::settled();
        (0..total).find(|call| {
            job.done = Some(f64::from(*call) / f64::from(total));
            job.follower.charge(50.0, false);
            job.plain(1, 100 * MIB);
            job.orders.contains(&Order::GiveUp)
        })
    };
    assert_eq!(calls_made(100_000), None);
    assert!(calls_made(10_000_000).is_some_and(|calls| calls < 20_000));
}

#[test]
fn cut_passes_are_followed_to_the_last_epoch_only_if_that_is_within_reach() {
    let epochs_made = |epochs: u32| {
        let mut job = Job::settled();
        (0..epochs).position(|epoch| {
            let pass = job.follower.progress.begin_pass(Some(100_000));
            for batch in 0..100_000 {
                if job.follower.progress.cuts_pass(pass) {
                    job.follower.progress.was_cut = true;
                    break;
                }
                job.done = Some((f64::from(epoch) + f64::from(batch) / 1e5) / f64::from(epochs));
                job.follower.progress.count_batch(pass);
                job.follower.charge(1000.0, false);
                job.plain(1, 100 * MIB);
            }
            job.orders.contains(&Order::GiveUp)
        })
    };
    assert_eq!(epochs_made(300), None);
    assert!(epochs_made(3000).is_some_and(|epochs| epochs < 150));
}

#[test]
fn growth_is_carried_before_a_run_is_given_up() {
    let mut job = Job::settled();
    for call in 0.. {
        (job.done, job.now.live) = (Some(f64::from(call) / 1e8), job.now.live + 512);
        job.take(0);
        job.plain(1, 100 * MIB);
        if job.orders.len() == 2 {
            break;
        }
    }
    assert_eq!(job.orders, [Order::Carry, Order::GiveUp]);
}

#[test]
fn a_later_short_trial_stops_soon_after_the_first_ones_last_news() {
    let run = |horizon| {
        let mut job = Job::new(TrialSettings { horizon, ..settings(false) });
        while job.orders.is_empty() {
            job.take(0);
            job.plain(u64::from(job.follower.events >= 500), 100 * MIB);
        }
        (job.follower.events, job.follower.horizon(true, false))
    };
    let (first, horizon) = run(None);
    assert!(first > 1000 && horizon == Some(Horizon::at(501)));
    assert!((502..510).contains(&run(horizon).0));
}

#[test]
fn a_pass_is_cut_after_its_steps_and_never_before_its_last_batch() {
    for (length, batches) in [(100, 5), (5, 5), (3, 3)] {
        let mut follower = Follower::new(settings(false));
        follower.progress.has_optimizer = true;
        let (pass, mut drawn) = (follower.progress.begin_pass(Some(length)), 0);
        while drawn < length && !follower.progress.cuts_pass(pass) {
            follower.progress.count_batch(pass);
            follower.progress.on_backward();
            follower.note_step(true);
            drawn += 1;
        }
        assert_eq!((drawn, follower.progress.cuts_pass(pass)), (batches, length > 5));
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(20), ..ProptestConfig::default() })]

    /// Each stretch has some inputs, a length, what it keeps at its start, and what it leaks in each call.
    #[test]
    fn skipping_reaches_the_peak_of_running_everything(
        stretches in prop::collection::vec((0..6u64, 1..300u64, 0..3u64, prop::sample::select(vec![0, 0, 512, 70_000])), 1..12),
        needs in prop::array::uniform6(1..400u64),
    ) {
        let (mut job, mut true_peak, mut have_run) = (Job::new(settings(true)), 0, [0; 6]);
        for (inputs, length, kept, leak) in stretches {
            job.now.live += kept * 10 * MIB;
            for _ in 0..length {
                let need = needs[inputs as usize] * MIB;
                job.now.live += leak;
                true_peak = true_peak.max(job.now.live + need);
                let runs = job.plain(inputs, need).is_some();
                prop_assert!(runs || have_run[inputs as usize] >= 2);
                have_run[inputs as usize] += u32::from(runs);
            }
        }
        prop_assert!(job.now.peak <= true_peak && true_peak <= job.now.peak + MIB.max(true_peak / 100));
    }

    /// What a call needs differs at random, for a reason that its key lacks.
    #[test]
    fn a_call_that_keeps_surprising_is_hardly_ever_skipped(needs in prop::collection::vec(1..=30u64, 500)) {
        let mut job = Job::new(settings(true));
        prop_assume!(needs.windows(2).take(8).all(|pair| pair[0] != pair[1]));
        prop_assert!(needs.iter().all(|need| job.plain(1, need * MIB).is_some()));
    }
}
