//! The sizes that may be tried, and what is left of them once the job has refused some.

/// The largest size tried when the user gives no maximum.
pub const LARGEST_BATCH: u64 = 1 << 26;

/// The multiples of `step` from `min` to `max`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Candidates {
    min: u64,
    max: u64,
    step: u64,
    /// An effective batch, which each of them divides.
    dividend: Option<u64>,
}

impl Candidates {
    /// `None` if there is no such size.
    pub fn new(min: u64, max: u64, multiple_of: u64) -> Option<Self> {
        let min = min.max(1).checked_next_multiple_of(multiple_of)?;
        let max = max - max % multiple_of;
        (min <= max).then_some(Self { min, max, step: multiple_of, dividend: None })
    }

    /// Only those that divide `number`.
    pub fn dividing(self, number: u64) -> Option<Self> {
        let sizes = self.divisors_of(number);
        Some(Self { min: *sizes.first()?, max: *sizes.last()?, dividend: Some(number), ..self })
    }

    pub fn min(&self) -> u64 {
        self.min
    }

    pub fn max(&self) -> u64 {
        self.max
    }

    pub fn step(&self) -> u64 {
        self.step
    }

    /// The candidate at or below `size`, or the smallest.
    pub fn nearest(&self, size: u64) -> u64 {
        match self.dividend {
            Some(number) => self.divisors_of(number).into_iter().rfind(|it| *it <= size).unwrap_or(self.min),
            None => (size - size % self.step).clamp(self.min, self.max),
        }
    }

    /// The next candidate up, or the largest.
    pub fn above(&self, size: u64) -> u64 {
        match self.dividend {
            Some(number) => self.divisors_of(number).into_iter().find(|it| *it > size).unwrap_or(self.max),
            None => self.nearest(size.saturating_add(self.step)),
        }
    }

    /// The next candidate down, or the smallest.
    pub fn below(&self, size: u64) -> u64 {
        self.nearest(size.saturating_sub(1))
    }

    #[must_use]
    pub fn up_to(self, size: u64) -> Self {
        Self { max: self.nearest(size), ..self }
    }

    /// Those that divide `number`, in rising order.
    pub(super) fn divisors_of(&self, number: u64) -> Vec<u64> {
        let is_allowed = |size: &u64| (self.min..=self.max).contains(size) && size.is_multiple_of(self.step);
        divisors(number).into_iter().filter(is_allowed).collect()
    }

    /// By the mildest rule that explains the sizes which the job has `taken` and `refused`: a smallest size, and a
    /// number of which each must be a multiple. `None` if there is no such rule.
    pub(super) fn without(self, refused: &[u64], taken: &[u64]) -> Option<Self> {
        let least = *taken.iter().min()?;
        let floor = refused.iter().filter(|size| **size < least).max().map_or(self.min, |size| size + 1);
        let step = divisors(least).into_iter().find(|step| {
            step.is_multiple_of(self.step)
                && taken.iter().all(|size| size.is_multiple_of(*step))
                && refused.iter().all(|size| *size < least || !size.is_multiple_of(*step))
        })?;
        let left = Self::new(floor.max(self.min), self.max, step)?;
        self.dividend.map_or(Some(left), |number| left.dividing(number))
    }
}

fn divisors(number: u64) -> Vec<u64> {
    let small = (1..=number.isqrt()).filter(|&divisor| number.is_multiple_of(divisor));
    let mut all: Vec<u64> = small.flat_map(|divisor| [divisor, number / divisor]).collect();
    all.sort_unstable();
    all.dedup();
    all
}
