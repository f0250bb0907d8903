//! The boundary between Cohort's decoder and a device. Internal: it may change in any release.
//!
//! [`Backend`] is a few coarse operations, each with its backward beside it. [`Reference`] implements them
//! in plain loops, [`conformance`] compares any other backend with it, and [`timing`] measures one.

mod backend;
pub mod conformance;
mod dither;
pub mod nf4;
mod operands;
mod profile;
mod ranks;
mod recurrent;
mod reference;
mod routing;
pub mod timing;
mod view;

pub use backend::{Backend, PACK_ROWS};
pub use dither::{Dither, StackedTensor};
pub use operands::{
    AdamState, AdamStep, Branch, Draw, Gated, Nonlinearity, PAGE_TOKENS, PagedCache, Precision, Qkv, Score,
    Slope, Span, Start, Tree,
};
pub use profile::Profile;
pub use ranks::{Collective, Failure, Ranks};
pub use recurrent::{Delta, Past, StateCache, StateSlots};
pub use reference::Reference;
pub use routing::{Groups, MOST_CHOICES, MOST_EXPERTS, Routing, UNCHOSEN};
pub use view::{Activations, Encoding, Floats, Matrix, View, Words};

#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    #[error("could not allocate {megabytes} MB ({cause}); set a smaller `memory` budget or free some memory")]
    OutOfMemory { megabytes: usize, cause: String },
    /// The backend cannot run the way it was asked to.
    #[error("{0}")]
    Unavailable(String),
    /// The device or one of its libraries went wrong.
    #[error("{0}")]
    Device(String),
    /// [`Ranks::settle`] says which, and why.
    #[error("another rank failed")]
    Elsewhere,
}

impl Error {
    /// Whether the user's settings are at fault, rather than the machine.
    pub fn is_input(&self) -> bool {
        matches!(self, Self::Unavailable(_))
    }
}

pub type Result<T> = std::result::Result<T, Error>;
