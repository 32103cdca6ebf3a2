//! Keeps a `CacheCopy` up to date from `WatchKvCacheEvents`.
//!
//! The copy and its cursor change together, a page at a time, so it is safe for a stream to break at any point. The
//! worker resumes from the cursor. If its log no longer has that position, or the cursor is from before a restart, it
//! sends a snapshot instead.

use std::convert::Infallible;
use std::time::Duration;

use tokio::sync::watch;
use tokio::task::JoinHandle;
use tonic::service::interceptor::InterceptedService;
use tonic::transport::Channel;
use tonic::{Code, Status};

use crate::v1::telemetry_client::TelemetryClient;
use crate::v1::{Cursor, WatchKvCacheEventsRequest, WatchKvCacheEventsResponse};
use crate::{CacheCopy, Tokens, next_page};

const MIN_BACKOFF: Duration = Duration::from_millis(50);
const MAX_BACKOFF: Duration = Duration::from_secs(1);

type Client = TelemetryClient<InterceptedService<Channel, Tokens>>;

/// The state of a [`Follower`]'s event stream, which says how far its copy of the cache can be trusted.
#[derive(Debug, Clone, Default)]
pub enum Feed {
    /// The worker has not answered yet.
    #[default]
    Connecting,
    /// The follower is catching up: the worker has more pages ready.
    Behind,
    /// The copy matches the worker's cache as of the last batch of events.
    Current,
    /// The last stream failed with this status, and the follower keeps retrying. The copy may describe a worker that
    /// is gone.
    Broken(Status),
}

/// What a follower knows at one moment.
#[derive(Debug, Default)]
pub struct View {
    /// The copy of the worker's prefix cache.
    pub cache: CacheCopy,
    /// The position in the worker's event log up to which `cache` has been updated. `None` before the first page, and
    /// after an error that discards the copy.
    pub cursor: Option<Cursor>,
    /// The state of the event stream.
    pub feed: Feed,
}

/// Keeps a copy of one worker's prefix cache up to date in a background task, until it is dropped. If the worker
/// restarts, it follows the new one at the same address.
pub struct Follower {
    view: watch::Receiver<View>,
    task: JoinHandle<()>,
}

impl Follower {
    /// Starts following the worker on `channel`. This function must be called inside a tokio runtime.
    ///
    /// `tokens` needs the events scope. `interval` is the least time between batches of events, from 10 ms to an
    /// hour.
    pub fn start(channel: Channel, tokens: Tokens, interval: Duration) -> Self {
        let (sender, view) = watch::channel(View::default());
        Self { view, task: tokio::spawn(follow(TelemetryClient::with_interceptor(channel, tokens), interval, sender)) }
    }

    /// Calls `reader` with the current view, and returns its result. Updates wait while it runs, so keep it short.
    pub fn read<T>(&self, reader: impl FnOnce(&View) -> T) -> T {
        reader(&self.view.borrow())
    }

    /// Returns once `condition` holds. It is checked at once, and after each change to the view.
    pub async fn wait_until(&self, condition: impl FnMut(&View) -> bool) {
        self.view.clone().wait_for(condition).await.map(drop).expect("the task runs as long as its follower");
    }

    /// Returns once the feed is [`Feed::Current`]. That may never happen, so use a timeout, and look at
    /// [`View::feed`] for the cause.
    pub async fn caught_up(&self) {
        self.wait_until(|view| matches!(view.feed, Feed::Current)).await;
    }
}

impl Drop for Follower {
    fn drop(&mut self) {
        self.task.abort();
    }
}

async fn follow(mut client: Client, interval: Duration, view: watch::Sender<View>) {
    let mut backoff = MIN_BACKOFF;
    loop {
        let Err(status) = read_stream(&mut client, interval, &view).await;
        let was_current = matches!(view.borrow().feed, Feed::Current);
        backoff = if was_current { MIN_BACKOFF } else { MAX_BACKOFF.min(backoff * 2) };
        view.send_modify(|view| view.fail(status));
        tokio::time::sleep(backoff).await;
    }
}

/// Applies one stream's pages to `view`. It returns only when the stream fails or an event cannot be applied.
async fn read_stream(
    client: &mut Client,
    interval: Duration,
    view: &watch::Sender<View>,
) -> Result<Infallible, Status> {
    let cursor = view.borrow().cursor.clone();
    let request = WatchKvCacheEventsRequest { cursor, interval_seconds: Some(interval.as_secs_f64()) };
    let mut stream = client.watch_kv_cache_events(request).await?.into_inner();
    loop {
        let page = next_page(&mut stream, interval).await?;
        view.send_modify(|view| view.apply_page(page));
        if let Feed::Broken(status) = &view.borrow().feed {
            return Err(status.clone());
        }
    }
}

impl View {
    fn apply_page(&mut self, page: WatchKvCacheEventsResponse) {
        self.cursor = page.cursor;
        self.feed = if page.more { Feed::Behind } else { Feed::Current };
        if let Err(error) = page.events.into_iter().try_for_each(|event| self.cache.apply(event)) {
            self.fail(Status::data_loss(error.to_string()));
        }
    }

    fn fail(&mut self, status: Status) {
        // After these errors, resuming from the cursor could never make the copy exact, so both are discarded.
        if matches!(status.code(), Code::DataLoss | Code::OutOfRange | Code::FailedPrecondition) {
            *self = Self::default();
        }
        self.feed = Feed::Broken(status);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::v1::kv_cache_event::Data;
    use crate::v1::{BlocksStored, KvCacheEvent, StoredBlock};

    fn page(parent_hash: Option<u64>, block_hash: u64) -> WatchKvCacheEventsResponse {
        let blocks = vec![StoredBlock { block_hash, token_ids: vec![1], ..Default::default() }];
        let data = Some(Data::Stored(BlocksStored { parent_hash, blocks, ..Default::default() }));
        let events = vec![KvCacheEvent { data, ..Default::default() }];
        WatchKvCacheEventsResponse { events, cursor: Some(Cursor::default()), more: false }
    }

    #[test]
    fn a_broken_stream_keeps_the_place_and_an_impossible_event_starts_afresh() {
        let mut view = View::default();
        view.apply_page(page(None, 1));
        view.fail(Status::unavailable(""));
        assert!(view.cursor.is_some() && view.cache.blocks().len() == 1);
        view.apply_page(page(Some(9), 2));
        assert!(view.cursor.is_none() && view.cache.blocks().len() == 0);
        assert!(matches!(view.feed, Feed::Broken(status) if status.code() == Code::DataLoss));
    }
}
