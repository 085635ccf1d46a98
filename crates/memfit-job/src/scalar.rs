//! Arithmetic on single numbers in the null GPU's memory, which the host can read and write.

#![allow(unsafe_code)]

#[derive(Clone, Copy)]
pub enum Arithmetic {
    Add,
    Subtract,
    Multiply,
    Divide,
    Negate,
    Absolute,
    Equal,
    Unequal,
}

impl Arithmetic {
    /// By PyTorch's name, in place or not.
    pub fn named(name: &str) -> Option<Self> {
        Some(match name.trim_end_matches('_') {
            "add" => Self::Add,
            "sub" => Self::Subtract,
            "mul" => Self::Multiply,
            "div" => Self::Divide,
            "neg" => Self::Negate,
            "abs" => Self::Absolute,
            "eq" => Self::Equal,
            "ne" => Self::Unequal,
            _ => return None,
        })
    }

    #[allow(clippy::float_cmp, reason = "it is the job that asks")]
    pub fn apply(self, [left, right]: [f64; 2]) -> f64 {
        match self {
            Self::Add => left + right,
            Self::Subtract => left - right,
            Self::Multiply => left * right,
            Self::Divide => left / right,
            Self::Negate => -left,
            Self::Absolute => left.abs(),
            Self::Equal => f64::from(left == right),
            Self::Unequal => f64::from(left != right),
        }
    }
}

#[derive(Clone, Copy)]
pub enum Element {
    Single,
    Double,
    Long,
    Bool,
}

impl Element {
    pub const ALL: [Self; 4] = [Self::Single, Self::Double, Self::Long, Self::Bool];

    /// `address` is that of a live tensor of this type with one element.
    pub fn read(self, address: usize) -> f64 {
        // SAFETY: the null GPU maps each tensor's memory into this process, aligned for its type.
        unsafe {
            match self {
                Self::Single => f64::from(*(address as *const f32)),
                Self::Double => *(address as *const f64),
                Self::Long => *(address as *const i64) as f64,
                Self::Bool => f64::from(*(address as *const u8) != 0),
            }
        }
    }

    pub fn write(self, address: usize, number: f64) {
        // SAFETY: as in `read`.
        unsafe {
            match self {
                Self::Single => *(address as *mut f32) = number as f32,
                Self::Double => *(address as *mut f64) = number,
                Self::Long => *(address as *mut i64) = number as i64,
                Self::Bool => *(address as *mut u8) = u8::from(number != 0.0),
            }
        }
    }
}
