//! Remembers the addresses of hosts. `ureq` looks a host up for every request, even on an open connection,
//! and a name server drops some of so many queries, at a cost of five seconds each.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use ureq::config::Config;
use ureq::http::Uri;
use ureq::unversioned::resolver::{ResolvedSocketAddrs, Resolver};
use ureq::unversioned::transport::NextTimeout;

use super::lock;

/// Short enough to follow a store that moves, within the attempts of one read.
const KEPT_FOR: Duration = Duration::from_secs(60);

#[derive(Debug, Default)]
pub(super) struct Remembering<R> {
    inner: R,
    known: Mutex<HashMap<String, (Instant, ResolvedSocketAddrs)>>,
}

impl<R: Resolver> Resolver for Remembering<R> {
    fn resolve(
        &self,
        uri: &Uri,
        config: &Config,
        timeout: NextTimeout,
    ) -> Result<ResolvedSocketAddrs, ureq::Error> {
        let origin = format!("{:?} {:?}", uri.scheme(), uri.authority());
        // The lock is held throughout, so that threads share one query.
        let mut known = lock(&self.known);
        if let Some((_, addresses)) = known.get(&origin).filter(|(since, _)| since.elapsed() < KEPT_FOR) {
            return Ok(addresses.clone());
        }
        let addresses = self.inner.resolve(uri, config, timeout)?;
        known.insert(origin, (Instant::now(), addresses.clone()));
        Ok(addresses)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(Debug, Default)]
    struct Counting(Mutex<usize>);

    impl Resolver for Counting {
        fn resolve(&self, _: &Uri, _: &Config, _: NextTimeout) -> Result<ResolvedSocketAddrs, ureq::Error> {
            *lock(&self.0) += 1;
            Ok(self.empty())
        }
    }

    #[test]
    fn each_origin_is_looked_up_once() {
        let resolver = Remembering::<Counting>::default();
        let timeout = NextTimeout {
            after: Duration::ZERO.into(),
            reason: ureq::Timeout::Resolve,
            per_read: None,
            per_write: None,
        };
        for url in
            ["https://a.test/x", "https://a.test/y", "http://a.test/x", "https://b.test/x", "https://a.test"]
        {
            resolver.resolve(&url.parse().unwrap(), &Config::default(), timeout).unwrap();
        }
        assert_eq!(*lock(&resolver.inner.0), 3);
    }
}
