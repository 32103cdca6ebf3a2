//! `follow HOST:PORT` keeps a copy of a worker's prefix cache. For each line on standard input, it prints the copy as
//! one line of JSON.

use std::error::Error;
use std::time::Duration;
use std::{env, io};

use serde_json::{Value, json};
use tailrace::{Feed, Follower, Key, Scope, Tls, Tokens, View};

fn main() -> Result<(), Box<dyn Error>> {
    let address = env::args().nth(1).ok_or("usage: follow HOST:PORT")?;
    let key = Key::load(None)?.narrow(Scope::Events.into())?;
    let runtime = tokio::runtime::Runtime::new()?;
    let _runtime_guard = runtime.enter();
    let channel = tailrace::channel(&address, &Tls::Off)?;
    let follower = Follower::start(channel, Tokens::new(key), Duration::from_millis(10));
    for line in io::stdin().lines() {
        line?;
        println!("{}", follower.read(describe));
    }
    Ok(())
}

fn describe(view: &View) -> Value {
    let blocks: Vec<_> = view.cache.blocks().map(|(hash, block)| json!([hash, block.parent, block.tokens])).collect();
    let error = match &view.feed {
        Feed::Broken(status) => Some(status.message()),
        _ => None,
    };
    json!({"current": matches!(view.feed, Feed::Current), "error": error, "blocks": blocks})
}
