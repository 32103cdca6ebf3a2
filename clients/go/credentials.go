package tailrace

import (
	"context"
	"time"

	"google.golang.org/grpc/credentials"
)

const tokenLifetime = 10 * time.Minute

// Credentials returns per-RPC credentials that give each call a token for the key's scopes. Making a token
// takes microseconds, so every call gets a new one and none needs renewing.
//
// Dial installs these credentials itself. On a connection of your own, they work for every method except
// the admin ones, which need a signed call.
func (k *Key) Credentials() credentials.PerRPCCredentials { return keyCredentials{k} }

type keyCredentials struct{ key *Key }

// callContextKey is the context key under which prepareSignedCall stores a Call for GetRequestMetadata to
// sign. gRPC asks for the header once it has a connection, and again for each retry, so signing that late
// never sends a stale time or a used nonce.
type callContextKey struct{}

func (c keyCredentials) GetRequestMetadata(ctx context.Context, _ ...string) (map[string]string, error) {
	if call, ok := ctx.Value(callContextKey{}).(Call); ok {
		return map[string]string{"authorization": c.key.Sign(call)}, nil
	}
	return map[string]string{"authorization": c.key.Token(time.Now().Add(tokenLifetime))}, nil
}

// RequireTransportSecurity is false because the worker decides whether TLS is needed: it serves plaintext
// only on loopback or on a network that it was told to trust.
func (keyCredentials) RequireTransportSecurity() bool { return false }
