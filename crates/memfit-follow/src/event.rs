//! What the job's side reports, and the reasons for which an event runs.

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Kind {
    /// An outermost call of a module with weights.
    #[default]
    Call,
    Backward,
    /// An optimizer's step.
    Update,
}

/// The allocator's figures, in bytes but for `allocations`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Reading {
    pub live: u64,
    pub peak: u64,
    /// All that was ever asked for. It is 0 for an allocator that keeps no such sum.
    pub ever: u64,
    pub allocations: u64,
    pub reserved: u64,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Event {
    pub kind: Kind,
    /// Its place in the job's code.
    pub site: u64,
    /// A digest of all that it could read, and of the calls whose graphs wait for a backward pass.
    pub inputs: u64,
    /// The job's own lines since the last event ran without something that a skipped step would have held.
    pub was_lacking: bool,
    /// That includes the activations of a skipped call.
    pub lacked_activations: bool,
    pub obstacle: Option<Obstacle>,
    /// `live` is what it would be had nothing been skipped.
    pub reading: Reading,
}

macro_rules! reasons {
    ($(#[$doc:meta])* $name:ident { $($variant:ident $words:literal,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
        pub enum $name { $($variant,)* }

        impl $name {
            /// By its name in this file.
            pub fn named(name: &str) -> Option<Self> {
                match name { $(stringify!($variant) => Some(Self::$variant),)* _ => None }
            }

            pub fn words(self) -> &'static str {
                match self { $(Self::$variant => $words,)* }
            }
        }
    };
}

reasons! {
    /// Why no key can stand for an event, or no stand-in for its results.
    Obstacle {
        SkippingOff "skipping is off",
        ChangesState "it changes its model or its arguments",
        Draws "it draws random numbers that could steer it",
        ReadsClock "it reads the clock",
        ReadsValues "it reads values that memfit cannot work out beforehand",
        TooMuchState "its model reaches too many objects to watch",
        KeepsMemory "it leaves memory in use that a skip does not",
        Output "its output cannot be made without it",
        Compiled "it is inside a compiled function",
        PartOfAStep "an earlier part of its step ran",
    }
}

/// Why an event runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Why {
    NewInputs,
    NewSegments,
    MoreInUse,
    OwnLines,
    Unconfirmed,
    Unsettled,
    Foreseen,
    Recorded,
    Cannot(Obstacle),
}

impl Why {
    pub fn words(self) -> &'static str {
        match self {
            Self::NewInputs => "its inputs are new",
            Self::NewSegments => "the allocator has other segments than when it last ran",
            Self::MoreInUse => "more memory is in use than when it last ran",
            Self::OwnLines => "the job's own lines took more before it",
            Self::Unconfirmed => "it has yet to take the same twice, in the same segments",
            Self::Unsettled => "the allocator's blocks have yet to lie as they did in an earlier run of it",
            Self::Foreseen => "an earlier trial was surprised by the job's own lines here",
            Self::Recorded => "`explain` looks for the holders of memory here",
            Self::Cannot(obstacle) => obstacle.words(),
        }
    }
}
