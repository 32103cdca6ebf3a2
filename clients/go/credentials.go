package tailrace

import (
	"context"
	"time"

	"google.golang.org/grpc/credentials"
)

const tokenLifetime = 10 * time.Minute

// Credentials gives each call a token for the key's scopes. A token costs microseconds, so every call
// gets a new one and none can grow old. Dial installs these; on a connection of your own they serve
// every method but the admin ones.
func (k *Key) Credentials() credentials.PerRPCCredentials { return keyCredentials{k} }

type keyCredentials struct{ key *Key }

// callToSign keys the Call that prepareCall puts in a context. gRPC asks for the header once it has a
// connection, and again for a retry, so signing here never sends a stale time or a used nonce.
type callToSign struct{}

func (c keyCredentials) GetRequestMetadata(ctx context.Context, _ ...string) (map[string]string, error) {
	if call, ok := ctx.Value(callToSign{}).(Call); ok {
		return map[string]string{"authorization": c.key.Sign(call)}, nil
	}
	return map[string]string{"authorization": c.key.Token(time.Now().Add(tokenLifetime))}, nil
}

// RequireTransportSecurity is false because the worker decides: it serves plaintext only on loopback
// or on a network that it was told to trust.
func (keyCredentials) RequireTransportSecurity() bool { return false }
