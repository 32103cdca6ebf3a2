//! Keys and headers, against the vectors that every language shares.

use std::path::Path;

use serde_json::Value;
use tailrace::{Call, Key, Scope, Scopes, Verifier, make_token, sign_call};
use tonic::Code;

fn vectors() -> Value {
    serde_json::from_str(include_str!("../../../protos/signing-vectors.json")).unwrap()
}

fn cases(name: &str) -> Vec<Value> {
    let cases = vectors()[name].as_array().unwrap().clone();
    assert!(!cases.is_empty());
    cases
}

fn text<'a>(value: &'a Value, name: &str) -> &'a str {
    value[name].as_str().unwrap()
}

fn root() -> Key {
    text(&vectors(), "root_key").parse().unwrap()
}

fn key_for(case: &Value) -> Key {
    let names: Vec<_> = case["scopes"].as_array().unwrap().iter().map(|name| name.as_str().unwrap()).collect();
    root().narrow(names.join(",").parse().unwrap()).unwrap()
}

fn refusal(verifier: &Verifier, header: &str, needed: Scope) -> Code {
    verifier.verify(Some(header), needed, 1000).unwrap_err().code()
}

#[test]
fn derived_keys_match_and_read_back() {
    assert_eq!(root().id(), text(&vectors(), "key_id"));
    for case in cases("derived_keys") {
        let line = text(&case, "key");
        assert_eq!(key_for(&case).to_line(), line);
        assert_eq!(make_token(&line.parse().unwrap(), 1), make_token(&key_for(&case), 1));
    }
}

#[test]
fn tokens_match_and_verify_until_they_expire() {
    let verifier = Verifier::new(&root().narrow(Scope::Events | Scope::Generate | Scope::Stats).unwrap());
    for case in cases("tokens") {
        let (key, header, expiry) = (key_for(&case), text(&case, "header"), case["expiry"].as_u64().unwrap());
        assert_eq!(make_token(&key, expiry), header);
        let scope = key.scopes().iter().next().unwrap();
        assert_eq!(verifier.verify(Some(header), scope, expiry - 1).unwrap(), key.scopes());
        assert_eq!(verifier.verify(Some(header), scope, expiry).unwrap_err().code(), Code::Unauthenticated);
    }
}

#[test]
fn signed_calls_match_and_pass_for_no_token() {
    for case in cases("signed_calls") {
        let call = Call {
            instance_id: text(&case, "instance_id"),
            method: text(&case, "method"),
            body: &hex::decode(text(&case, "body")).unwrap(),
            time: case["time"].as_u64().unwrap(),
            nonce: hex::decode(text(&case, "nonce")).unwrap().try_into().unwrap(),
        };
        let header = sign_call(&key_for(&case), call);
        assert_eq!(header, text(&case, "header"));
        assert_eq!(refusal(&Verifier::new(&root()), &header, Scope::Generate), Code::Unauthenticated);
    }
}

#[test]
fn a_token_changed_or_cut_anywhere_is_refused() {
    let verifier = Verifier::new(&root());
    let token = make_token(&root().narrow(Scope::Generate.into()).unwrap(), 2000);
    verifier.verify(Some(&token), Scope::Generate, 1000).unwrap();
    for place in 0..token.len() {
        let mut changed = token.clone();
        changed.replace_range(place..=place, if &token[place..=place] == "3" { "4" } else { "3" });
        assert_eq!(refusal(&verifier, &changed, Scope::Generate), Code::Unauthenticated, "{changed}");
        assert_eq!(refusal(&verifier, &token[..place], Scope::Generate), Code::Unauthenticated);
    }
    assert_eq!(refusal(&verifier, &token.replace("generate", "stats"), Scope::Stats), Code::Unauthenticated);
}

#[test]
fn scopes_are_held_to() {
    let stats = root().narrow(Scope::Stats.into()).unwrap();
    let (everything, narrow) = (make_token(&root(), 2000), make_token(&stats, 2000));
    assert_eq!(refusal(&Verifier::new(&root()), &narrow, Scope::Generate), Code::PermissionDenied);
    assert_eq!(refusal(&Verifier::new(&root()), &everything, Scope::Admin), Code::PermissionDenied);
    assert_eq!(refusal(&Verifier::new(&stats), &everything, Scope::Stats), Code::Unauthenticated);
    assert!(stats.narrow(Scope::Stats | Scope::Events).unwrap_err().to_string().contains("lacks the events scope"));
    assert!("".parse::<Scopes>().is_err());
}

#[test]
fn damaged_keys_are_refused_without_showing_the_secret() {
    let root_line = text(&vectors(), "root_key").to_owned();
    let line = root().narrow(Scope::Events | Scope::Stats).unwrap().to_line();
    for (damaged, cause) in [
        (String::new(), "expected one line"),
        (format!("{line}\n{line}"), "expected one line"),
        (root_line.replace("1e1f", "1e1e"), "match its id"),
        (root_line.replace("-v1", "-v2"), "version 2 needs a newer"),
        (line.replace("events+stats", "stats+events"), "match its scopes"),
        (line.replace("events+stats", "stats"), "match its scopes"),
        (line.replace("events", "logs"), "unknown scope"),
    ] {
        let message = damaged.parse::<Key>().unwrap_err().to_string();
        assert!(message.contains(cause) && message.len() < 80, "{message}");
    }
    assert_eq!(format!("{:?}", root()), format!("Key({}, admin+events+generate+stats)", root().id()));
}

#[test]
fn key_files_from_any_editor_load() {
    let path = Path::new(env!("CARGO_TARGET_TMPDIR")).join("key");
    let line = format!("\u{feff} {}\r\n", text(&vectors(), "root_key"));
    let utf16 = |order: fn(u16) -> [u8; 2]| line.encode_utf16().flat_map(order).collect::<Vec<_>>();
    for bytes in [line.clone().into_bytes(), utf16(u16::to_le_bytes), utf16(u16::to_be_bytes)] {
        std::fs::write(&path, bytes).unwrap();
        assert_eq!(Key::load(Some(&path)).unwrap().to_line(), root().to_line());
    }
}
