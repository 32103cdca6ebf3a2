package tailrace

import (
	"encoding/hex"
	"encoding/json"
	"os"
	"testing"
	"testing/synctest"
	"time"
)

type signingVectors struct {
	RootKey      string           `json:"root_key"`
	KeyID        string           `json:"key_id"`
	ScopeSecrets map[Scope]string `json:"scope_secrets"`
	DerivedKeys  []struct {
		Scopes     []Scope
		Key        string
		SigningKey string `json:"signing_key"`
	} `json:"derived_keys"`
	Tokens []struct {
		Scopes []Scope
		Expiry int64
		Header string
	}
	SignedCalls []struct {
		Scopes                      []Scope
		Time                        int64
		InstanceID                  string `json:"instance_id"`
		Nonce, Method, Body, Header string
	} `json:"signed_calls"`
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func equal[T comparable](t *testing.T, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("got %v, want %v", got, want)
	}
}

func readVectors(t *testing.T) (signingVectors, *Key) {
	var v signingVectors
	if err := json.Unmarshal(must(os.ReadFile("../../protos/signing-vectors.json")), &v); err != nil {
		t.Fatal(err)
	}
	if len(v.ScopeSecrets) == 0 || len(v.DerivedKeys) == 0 || len(v.Tokens) == 0 || len(v.SignedCalls) == 0 {
		t.Fatal("a section of the vectors is missing")
	}
	return v, must(ParseKey(v.RootKey))
}

func TestKeysMatchTheVectors(t *testing.T) {
	v, root := readVectors(t)
	equal(t, root.ID(), v.KeyID)
	equal(t, len(root.Scopes()), len(v.ScopeSecrets))
	for scope, secret := range v.ScopeSecrets {
		equal(t, hex.EncodeToString(must(root.Narrow(scope)).secrets[0]), secret)
	}
	for _, each := range v.DerivedKeys {
		parsed := must(ParseKey(each.Key))
		equal(t, hex.EncodeToString(parsed.signingKey()), each.SigningKey)
		equal(t, hex.EncodeToString(must(root.Narrow(each.Scopes...)).signingKey()), each.SigningKey)
		for _, scope := range each.Scopes {
			equal(t, hex.EncodeToString(must(parsed.Narrow(scope)).secrets[0]), v.ScopeSecrets[scope])
		}
	}
}

func TestHeadersMatchTheVectors(t *testing.T) {
	v, root := readVectors(t)
	for _, each := range v.Tokens {
		equal(t, must(root.Narrow(each.Scopes...)).Token(time.Unix(each.Expiry, 0)), each.Header)
	}
	for _, each := range v.SignedCalls {
		call := Call{each.InstanceID, each.Method, must(hex.DecodeString(each.Body))}
		key, nonce := must(root.Narrow(each.Scopes...)), must(hex.DecodeString(each.Nonce))
		equal(t, key.signAt(call, time.Unix(each.Time, 0), nonce), each.Header)
	}
}

func TestCredentialsRenewTheirToken(t *testing.T) {
	v, root := readVectors(t)
	vector := v.Tokens[0]
	credentials := must(root.Narrow(vector.Scopes...)).Credentials()
	synctest.Test(t, func(t *testing.T) { // synctest's fake clock starts years before the vector's time.
		must(credentials.GetRequestMetadata(t.Context()))
		time.Sleep(time.Until(time.Unix(vector.Expiry, 0).Add(-10 * time.Minute)))
		equal(t, must(credentials.GetRequestMetadata(t.Context()))["authorization"], vector.Header)
	})
}
