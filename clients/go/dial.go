// Package tailrace connects to a Tailrace worker: it reads keys, and dials a connection that
// authenticates every call. The generated clients in package tailracev1 run on that connection.
package tailrace

import (
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net"
	"os"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/keepalive"
)

// Dial returns a connection to the worker at address, which is HOST:PORT. The connection sends admin
// methods as signed calls, and all others with a token. It connects on first use, and reconnects by itself.
// The caller must close it.
//
// The connection is plaintext unless options include WithTLS. Options override Dial's defaults.
func Dial(address string, key *Key, options ...grpc.DialOption) (*grpc.ClientConn, error) {
	if _, port, err := net.SplitHostPort(address); err != nil || port == "" {
		return nil, fmt.Errorf("the worker's address must be HOST:PORT, not %q", address)
	}
	if key == nil || len(key.scopes) == 0 {
		return nil, errors.New("a connection needs a key from LoadKey or ParseKey")
	}
	defaults := []grpc.DialOption{
		grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithPerRPCCredentials(key.Credentials()),
		grpc.WithChainUnaryInterceptor(signUnary),
		grpc.WithChainStreamInterceptor(signStream),
		// Without pings, a worker that is stopped or cut off goes unnoticed.
		grpc.WithKeepaliveParams(keepalive.ClientParameters{Time: 10 * time.Second, Timeout: 20 * time.Second}),
		// gRPC's default backoff grows to two minutes, so it could take that long to find a restarted worker.
		grpc.WithConnectParams(grpc.ConnectParams{
			Backoff: backoff.Config{
				BaseDelay: 100 * time.Millisecond, Multiplier: 1.6, Jitter: 0.2, MaxDelay: time.Second,
			},
			MinConnectTimeout: 20 * time.Second,
		}),
		grpc.WithNoProxy(), // As in the Python SDK: $HTTPS_PROXY is meant for the web, not for tokens.
	}
	// With the passthrough resolver, every attempt to connect looks the host name up again, so a worker that
	// has moved is found at once.
	return grpc.NewClient("passthrough:///"+address, append(defaults, options...)...)
}

// WithTLS returns an option that makes Dial use TLS. It trusts the PEM certificates in caFile, or the
// system's certificate authorities if caFile is empty.
func WithTLS(caFile string) (grpc.DialOption, error) {
	config := &tls.Config{}
	if caFile != "" {
		pem, err := os.ReadFile(caFile)
		if err != nil {
			return nil, fmt.Errorf("cannot read the TLS certificates: %w", err)
		}
		config.RootCAs = x509.NewCertPool()
		if !config.RootCAs.AppendCertsFromPEM(pem) {
			return nil, fmt.Errorf("%s holds no PEM certificate", caFile)
		}
	}
	return grpc.WithTransportCredentials(credentials.NewTLS(config)), nil
}
