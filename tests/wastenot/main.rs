//! The package's integration tests, in one binary because each binary is slow to link.

#[cfg(feature = "cli")]
mod cli;
#[cfg(feature = "download")]
mod hub;
#[cfg(feature = "images")]
mod images;
#[cfg(feature = "download")]
mod mock_hub;
mod model;
mod text;
