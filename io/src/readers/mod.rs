//! Reader threads that fill slots while the engine computes.

use wastenot_core::host::{ReadError, RecordId};

/// Stored records, spread over one or more drives.
pub trait Records: Send + Sync {
    /// How many drives can be read independently. At least one.
    fn drives(&self) -> usize;

    /// The drive that holds `record`, below [`Records::drives`].
    fn drive_of(&self, record: RecordId) -> usize;

    /// Fills the front of `buffer` with `record` and verifies it. Blocks, and runs on many threads at once.
    fn read(&self, record: RecordId, buffer: &mut [u8]) -> Result<(), ReadError>;
}
