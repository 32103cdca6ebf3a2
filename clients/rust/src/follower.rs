//! Keeps a `CacheCopy` up to date from `WatchKvCacheEvents`.
//!
//! The copy and its cursor change together, a page at a time. So a stream may break anywhere: the worker goes on
//! from the cursor, or sends a snapshot where that place is gone or was another instance's.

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

const FIRST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

type Client = TelemetryClient<InterceptedService<Channel, Tokens>>;

/// How a follower stands with its worker.
#[derive(Debug, Clone, Default)]
pub enum Feed {
    /// Nothing has been heard yet.
    #[default]
    Connecting,
    /// More pages are waiting.
    Behind,
    /// The copy is the worker's cache as of its last batch.
    Current,
    /// The last stream failed, and the follower keeps trying. The copy may be of a worker that is gone.
    Broken(Status),
}

/// What a follower knows at one moment.
#[derive(Debug, Default)]
pub struct View {
    pub cache: CacheCopy,
    /// The place in the worker's log that `cache` stands for.
    pub cursor: Option<Cursor>,
    pub feed: Feed,
}

/// Follows one worker until it is dropped. It outlives the worker, and follows the next one at that address.
pub struct Follower {
    view: watch::Receiver<View>,
    task: JoinHandle<()>,
}

impl Follower {
    /// `tokens` needs the events scope. `interval` is the least time between batches, from 10 ms to an hour.
    pub fn start(channel: Channel, tokens: Tokens, interval: Duration) -> Self {
        let (sender, view) = watch::channel(View::default());
        Self { view, task: tokio::spawn(follow(TelemetryClient::with_interceptor(channel, tokens), interval, sender)) }
    }

    /// Updates wait while `look` runs, so keep it short.
    pub fn read<T>(&self, look: impl FnOnce(&View) -> T) -> T {
        look(&self.view.borrow())
    }

    /// Returns once `condition` holds. It is tried now, and after each change.
    pub async fn wait_until(&self, condition: impl FnMut(&View) -> bool) {
        self.view.clone().wait_for(condition).await.map(drop).expect("the task runs as long as its follower");
    }

    /// Returns once the copy is current. That may be never: give it a timeout, and see `View::feed` for the cause.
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
    let mut pause = FIRST_PAUSE;
    loop {
        let Err(status) = read_stream(&mut client, interval, &view).await;
        let was_current = matches!(view.borrow().feed, Feed::Current);
        pause = if was_current { FIRST_PAUSE } else { LONGEST_PAUSE.min(pause * 2) };
        view.send_modify(|view| view.fail(status));
        tokio::time::sleep(pause).await;
    }
}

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
        view.send_modify(|view| view.take(page));
        if let Feed::Broken(status) = &view.borrow().feed {
            return Err(status.clone());
        }
    }
}

impl View {
    fn take(&mut self, page: WatchKvCacheEventsResponse) {
        self.cursor = page.cursor;
        self.feed = if page.more { Feed::Behind } else { Feed::Current };
        if let Err(error) = page.events.into_iter().try_for_each(|event| self.cache.apply(event)) {
            self.fail(Status::data_loss(error.to_string()));
        }
    }

    fn fail(&mut self, status: Status) {
        // Going on from this cursor could never mend the copy.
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
        let blocks = vec![StoredBlock { block_hash, token_ids: vec![1], cache_level: 0 }];
        let data = Some(Data::Stored(BlocksStored { parent_hash, blocks, ..Default::default() }));
        let events = vec![KvCacheEvent { data, ..Default::default() }];
        WatchKvCacheEventsResponse { events, cursor: Some(Cursor::default()), more: false }
    }

    #[test]
    fn a_broken_stream_keeps_the_place_and_an_impossible_event_starts_afresh() {
        let mut view = View::default();
        view.take(page(None, 1));
        view.fail(Status::unavailable(""));
        assert!(view.cursor.is_some() && view.cache.blocks().len() == 1);
        view.take(page(Some(9), 2));
        assert!(view.cursor.is_none() && view.cache.blocks().len() == 0);
        assert!(matches!(view.feed, Feed::Broken(status) if status.code() == Code::DataLoss));
    }
}
