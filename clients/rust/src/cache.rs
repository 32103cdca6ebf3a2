//! A copy of the set of blocks in one worker's prefix cache, built from its KV events. It does no I/O.
//!
//! Every block is in both of `CacheCopy`'s maps, and its parent was present when it was stored.

use std::collections::HashMap;
use std::sync::Arc;

use ring::digest;

use crate::Error;
use crate::v1::kv_cache_event::Data;
use crate::v1::{BlocksStored, KvCacheEvent, SnapshotPart};

/// A cached block. These fields identify it uniquely, so a block can be looked up without its hash, which only the
/// worker can compute.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Block {
    /// The hash of the block before this one; `None` at the start of a prompt.
    pub parent: Option<u64>,
    /// The block's token ids.
    pub tokens: Box<[i32]>,
    /// The hex SHA-256 of the request's `cache_salt`; empty if it had no salt.
    pub salt_digest: Arc<str>,
    /// The LoRA adapter that the block was computed with, as `NAME@DIGEST`; empty for the base model.
    pub adapter: Arc<str>,
    /// The hex SHA-256 of each image that has tokens in the block.
    pub image_digests: Box<[String]>,
}

/// The blocks in one worker's prefix cache: their tokens and hashes, without their keys and values.
#[derive(Debug, Default)]
pub struct CacheCopy {
    blocks: HashMap<u64, Arc<Block>>,
    hashes: HashMap<Arc<Block>, u64>,
    /// The worker's block size, taken from the first block stored. Only full blocks are cached.
    tokens_per_block: usize,
    partial: bool,
}

impl CacheCopy {
    /// Applies the next KV event. It fails if the event does not follow from those before it, and the copy is then
    /// not exact until the next `created` event.
    pub fn apply(&mut self, event: KvCacheEvent) -> Result<(), Error> {
        let (id, partial) = (event.event_id, event.snapshot() == SnapshotPart::Body);
        let outcome = match event.data {
            Some(Data::Created(_)) => {
                *self = Self::default();
                Ok(())
            }
            Some(Data::Stored(run)) => self.store(run),
            Some(Data::Removed(removed)) => removed.block_hashes.iter().try_for_each(|&hash| self.remove(hash)),
            None => Err("is of a kind that this client does not know"),
        };
        self.partial = partial;
        outcome.map_err(|fault| Error::Event(format!("KV event {id} {fault}")))
    }

    /// How many tokens at the start of `tokens` are in cached blocks of the base model, under this `cache_salt`. An
    /// empty string means no salt. The count stops before the first block with an image's tokens.
    ///
    /// A worker always computes a prompt's last token, so leave that off to learn what a request would reuse.
    pub fn cached_tokens(&self, tokens: &[i32], cache_salt: &str) -> usize {
        if self.blocks.is_empty() {
            return 0;
        }
        let salt_digest = match cache_salt {
            "" => String::new(),
            salt => hex::encode(digest::digest(&digest::SHA256, salt.as_bytes())),
        };
        // One lookup key is reused for every block, so that the loop does not allocate.
        let mut wanted = Block {
            parent: None,
            tokens: vec![0; self.tokens_per_block].into(),
            salt_digest: salt_digest.into(),
            adapter: "".into(),
            image_digests: Box::default(),
        };
        let mut cached = 0;
        for block_tokens in tokens.chunks_exact(self.tokens_per_block) {
            wanted.tokens.copy_from_slice(block_tokens);
            let Some(&hash) = self.hashes.get(&wanted) else { break };
            wanted.parent = Some(hash);
            cached += self.tokens_per_block;
        }
        cached
    }

    /// Every cached block with its hash, in no particular order.
    pub fn blocks(&self) -> impl ExactSizeIterator<Item = (u64, &Block)> {
        self.blocks.iter().map(|(&hash, block)| (hash, &**block))
    }

    /// True in the middle of a snapshot, when some blocks have yet to arrive.
    pub fn is_partial(&self) -> bool {
        self.partial
    }

    fn store(&mut self, run: BlocksStored) -> Result<(), &'static str> {
        let mut parent = run.parent_hash;
        if parent.is_some_and(|hash| !self.blocks.contains_key(&hash)) {
            return Err("stores a block whose parent is not cached");
        }
        let (salt_digest, adapter): (Arc<str>, Arc<str>) = (run.salt_digest.into(), run.adapter.into());
        for stored in run.blocks {
            let (hash, tokens) = (stored.block_hash, stored.token_ids.into_boxed_slice());
            if self.blocks.is_empty() {
                self.tokens_per_block = tokens.len();
            }
            if tokens.is_empty() || tokens.len() != self.tokens_per_block {
                return Err("stores a block that is not full");
            }
            let block = Arc::new(Block {
                parent,
                tokens,
                salt_digest: salt_digest.clone(),
                adapter: adapter.clone(),
                image_digests: stored.image_digests.into(),
            });
            if self.blocks.contains_key(&hash) || self.hashes.contains_key(&block) {
                return Err("stores a block that is cached already");
            }
            self.blocks.insert(hash, block.clone());
            self.hashes.insert(block, hash);
            parent = Some(hash);
        }
        Ok(())
    }

    fn remove(&mut self, hash: u64) -> Result<(), &'static str> {
        let block = self.blocks.remove(&hash).ok_or("removes a block that is not cached")?;
        self.hashes.remove(&block);
        Ok(())
    }
}
