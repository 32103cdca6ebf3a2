package tailrace

import (
	"bytes"
	"crypto/hkdf"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"
)

// A Scope is a group of methods that a key may call.
type Scope string

const (
	Admin    Scope = "admin"    // Loads models, which can run code; resets the cache; stops the worker.
	Events   Scope = "events"   // Reads KV events, which show prompt tokens.
	Generate Scope = "generate" // Runs and tokenizes prompts.
	Stats    Scope = "stats"    // Reads iteration stats.
)

const secretBytes = 32

var (
	allScopes  = []Scope{Admin, Events, Generate, Stats}
	keyLine    = regexp.MustCompile(`^tailrace-key-v1:([0-9a-f]{16}):([a-z+]+):((?:[0-9a-f]{64})+)$`)
	keyVersion = regexp.MustCompile(`^tailrace-key-v(\d{1,4}):`)
)

// A Key holds one secret for each of its scopes. It never changes, so goroutines may share it.
type Key struct {
	id      string
	scopes  []Scope  // Sorted, and never empty.
	secrets [][]byte // secrets[i] is the secret of scopes[i].
}

// ParseKey parses the one line of a key file. Its errors never quote the line, which may hold a secret.
func ParseKey(line string) (*Key, error) {
	line = strings.TrimSpace(line)
	match := keyLine.FindStringSubmatch(line)
	if match == nil {
		if version := keyVersion.FindStringSubmatch(line); version != nil && version[1] != "1" {
			return nil, fmt.Errorf("key format version %s needs a newer Tailrace", version[1])
		}
		return nil, errors.New("expected one line of the form tailrace-key-v1:ID:SCOPES:SECRET")
	}
	key, names := &Key{id: match[1]}, match[2]
	secret, _ := hex.DecodeString(match[3]) // The pattern admits only whole bytes of hex.
	if names == "root" {
		if hex.EncodeToString(derive(secret, "tailrace/v1/key-id", 8)) != key.id {
			return nil, errors.New("the key is damaged: its secret does not match its id")
		}
		key.scopes = allScopes
		for _, scope := range allScopes {
			key.secrets = append(key.secrets, derive(secret, "tailrace/v1/scope/"+string(scope), secretBytes))
		}
		return key, nil
	}
	for _, scope := range allScopes {
		if slices.Contains(strings.Split(names, "+"), string(scope)) {
			key.scopes = append(key.scopes, scope)
		}
	}
	if join(key.scopes, "+") != names {
		return nil, fmt.Errorf("the key is damaged: its scopes are not a sorted set of %s", join(allScopes, ", "))
	}
	if len(secret) != secretBytes*len(key.scopes) {
		return nil, errors.New("the key is damaged: its secret does not match its scopes")
	}
	key.secrets = slices.Collect(slices.Chunk(secret, secretBytes))
	return key, nil
}

// ID returns the key's id, which is not secret. All keys derived from one root key have the same id.
func (k *Key) ID() string { return k.id }

// Scopes lists the key's scopes, sorted.
func (k *Key) Scopes() []Scope { return slices.Clone(k.scopes) }

// Narrow returns a key with only these scopes, all of which k must have.
func (k *Key) Narrow(scopes ...Scope) (*Key, error) {
	if len(scopes) == 0 {
		return nil, errors.New("a key needs at least one scope")
	}
	narrow := &Key{id: k.id, scopes: slices.Compact(slices.Sorted(slices.Values(scopes)))}
	for _, scope := range narrow.scopes {
		index := slices.Index(k.scopes, scope)
		if index < 0 {
			return nil, fmt.Errorf("the key lacks the %s scope; it has %s", scope, join(k.scopes, ", "))
		}
		narrow.secrets = append(narrow.secrets, k.secrets[index])
	}
	return narrow, nil
}

// Format implements fmt.Formatter. It prints only the id and the scopes, whatever the verb, so that a
// logged key shows no secret.
func (k Key) Format(out fmt.State, _ rune) {
	fmt.Fprintf(out, "key %s (%s)", k.id, join(k.scopes, ", "))
}

// signingKey is the HMAC key for credentials that claim exactly k's scopes.
func (k *Key) signingKey() []byte {
	return derive(bytes.Join(k.secrets, nil), "tailrace/v1/sign/"+join(k.scopes, "+"), secretBytes)
}

func derive(secret []byte, info string, length int) []byte {
	derived, err := hkdf.Key(sha256.New, secret, nil, info, length)
	if err != nil {
		panic(err) // HKDF fails only on a far longer output or shorter secret than this package uses.
	}
	return derived
}

func join(scopes []Scope, separator string) string {
	names := make([]string, len(scopes))
	for i, scope := range scopes {
		names[i] = string(scope)
	}
	return strings.Join(names, separator)
}
