use tailrace::CacheCopy;
use tailrace::v1::kv_cache_event::Data;
use tailrace::v1::{BlocksRemoved, BlocksStored, CacheCreated, KvCacheEvent, SnapshotPart, StoredBlock};

const DIGEST_OF_ABC: &str = "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad";

fn event(data: Data) -> KvCacheEvent {
    KvCacheEvent { data: Some(data), ..Default::default() }
}

/// Blocks of two tokens, with hashes that count up from `first_hash`.
fn run(parent_hash: Option<u64>, first_hash: u64, tokens: &[i32]) -> BlocksStored {
    let block = |(block_hash, tokens): (u64, &[i32])| StoredBlock {
        block_hash,
        token_ids: tokens.into(),
        ..Default::default()
    };
    BlocksStored {
        parent_hash,
        blocks: (first_hash..).zip(tokens.chunks(2)).map(block).collect(),
        ..Default::default()
    }
}

fn removed(hashes: &[u64]) -> KvCacheEvent {
    event(Data::Removed(BlocksRemoved { block_hashes: hashes.into() }))
}

fn copy_of(runs: impl IntoIterator<Item = BlocksStored>) -> CacheCopy {
    let mut copy = CacheCopy::default();
    runs.into_iter().for_each(|run| copy.apply(event(Data::Stored(run))).unwrap());
    copy
}

#[test]
fn a_lookup_walks_whole_blocks_from_the_root() {
    let mut copy = copy_of([run(None, 1, &[1, 2, 3, 4, 5, 6]), run(Some(1), 10, &[7, 8])]);
    assert_eq!(copy.cached_tokens(&[1, 2, 3, 4, 5, 6, 7, 8], ""), 6);
    assert_eq!(copy.cached_tokens(&[1, 2, 3, 4, 5], ""), 4);
    assert_eq!(copy.cached_tokens(&[1, 2, 7, 8, 5, 6], ""), 4);
    assert_eq!(copy.cached_tokens(&[9, 9, 1, 2], ""), 0);
    assert_eq!(copy.cached_tokens(&[3, 4], ""), 0);
    copy.apply(removed(&[3, 2])).unwrap();
    assert_eq!(copy.cached_tokens(&[1, 2, 3, 4, 5, 6], ""), 2);
}

#[test]
fn salts_and_adapters_share_nothing() {
    let salted = BlocksStored { salt_digest: DIGEST_OF_ABC.into(), ..run(None, 1, &[1, 2, 3, 4]) };
    let adapted = BlocksStored { adapter: "poems".into(), ..run(None, 10, &[1, 2, 3, 4]) };
    let copy = copy_of([salted, adapted, run(None, 20, &[1, 2])]);
    assert_eq!(["abc", "", "other"].map(|salt| copy.cached_tokens(&[1, 2, 3, 4], salt)), [4, 2, 0]);
}

#[test]
fn the_same_tokens_with_another_image_are_another_block() {
    let copy = copy_of([(1, "a"), (2, "b")].map(|(hash, digest)| {
        let mut stored = run(None, hash, &[7, 7]);
        stored.blocks[0].image_digests.push(digest.into());
        stored
    }));
    assert!(copy.blocks().all(|(hash, block)| *block.image_digests == [if hash == 1 { "a" } else { "b" }]));
    assert_eq!((copy.blocks().len(), copy.cached_tokens(&[7, 7], "")), (2, 0));
}

#[test]
fn a_snapshot_replaces_the_copy_and_is_partial_until_its_end() {
    let mut copy = copy_of([run(None, 1, &[1, 2])]);
    let part = |part: SnapshotPart, data| KvCacheEvent { snapshot: part.into(), ..event(data) };
    copy.apply(part(SnapshotPart::Body, Data::Created(CacheCreated::default()))).unwrap();
    assert!(copy.is_partial());
    assert_eq!(copy.cached_tokens(&[1, 2], ""), 0);
    copy.apply(part(SnapshotPart::End, Data::Stored(run(None, 1, &[5])))).unwrap();
    assert!(!copy.is_partial());
    assert_eq!(copy.cached_tokens(&[5, 6], ""), 1, "a new worker may have another block size");
}

#[test]
fn events_that_cannot_follow_are_errors() {
    let stored = |parent, hash, tokens: &[i32]| event(Data::Stored(run(parent, hash, tokens)));
    for (event, cause) in [
        (stored(Some(9), 2, &[3, 4]), "parent is not cached"),
        (stored(None, 1, &[3, 4]), "cached already"),
        (stored(None, 2, &[1, 2]), "cached already"),
        (stored(Some(1), 2, &[3]), "not full"),
        (removed(&[9]), "removes a block that is not cached"),
        (KvCacheEvent::default(), "does not know"),
    ] {
        assert!(copy_of([run(None, 1, &[1, 2])]).apply(event).unwrap_err().to_string().contains(cause), "{cause}");
    }
}
