//! Which faults are worth another attempt, and how long to wait before it.

use std::time::Duration;

use super::names::Repository;
use super::{HubError, HubSettings, OnRetry};

const LONGEST_PAUSE: Duration = Duration::from_secs(30);
/// The hub counts requests in windows of five minutes. A far longer wait would look like a hang.
const LONGEST_ASKED_PAUSE: Duration = Duration::from_secs(600);

pub(super) enum Fault {
    /// Another attempt may succeed, after at least `asked_pause`.
    Passing { cause: String, asked_pause: Duration },
    /// Another attempt would end the same way.
    Lasting(String),
    /// The same, with a cause that has its own advice.
    Known(HubError),
}

impl Fault {
    pub(super) fn passing(cause: impl ToString) -> Self {
        Self::Passing { cause: cause.to_string(), asked_pause: Duration::ZERO }
    }
}

impl From<HubError> for Fault {
    fn from(error: HubError) -> Self {
        Self::Known(error)
    }
}

pub(super) struct Backoff<'a> {
    attempts: u32,
    pause: Duration,
    on_retry: &'a OnRetry,
}

impl<'a> Backoff<'a> {
    pub(super) fn new(attempts: u32, settings: &'a HubSettings) -> Self {
        Self { attempts, pause: settings.first_pause, on_retry: &settings.on_retry }
    }

    /// Repeats `attempt` until it succeeds, fails for good, or has failed too often.
    pub(super) fn run<T>(
        mut self,
        repository: &Repository,
        file: &str,
        mut attempt: impl FnMut() -> Result<T, Fault>,
    ) -> Result<T, HubError> {
        let mut attempts = 0;
        let cause = loop {
            attempts += 1;
            match attempt() {
                Ok(value) => return Ok(value),
                Err(Fault::Known(error)) => return Err(error),
                Err(Fault::Passing { cause, asked_pause }) if asked_pause > LONGEST_ASKED_PAUSE => {
                    break format!("{cause}; try again in {} minutes", asked_pause.as_secs().div_ceil(60));
                }
                Err(Fault::Passing { cause, asked_pause }) if attempts < self.attempts => {
                    let pause = self.next_pause().max(asked_pause);
                    (self.on_retry)(file, &cause, pause);
                    std::thread::sleep(pause);
                }
                Err(Fault::Passing { cause, .. } | Fault::Lasting(cause)) => break cause,
            }
        };
        Err(HubError::Failed { model: repository.to_string(), file: file.to_owned(), attempts, cause })
    }

    fn next_pause(&mut self) -> Duration {
        let pause = self.pause.min(LONGEST_PAUSE);
        self.pause = 2 * pause;
        pause
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pauses_double_up_to_a_ceiling() {
        let settings = HubSettings { first_pause: Duration::from_secs(4), ..HubSettings::default() };
        let mut backoff = Backoff::new(9, &settings);
        assert_eq!([(); 5].map(|()| backoff.next_pause().as_secs()), [4, 8, 16, 30, 30]);
    }
}
