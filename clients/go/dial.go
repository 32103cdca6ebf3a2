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

// Dial returns a connection to the worker at HOST:PORT. Admin methods go as signed calls, and the rest
// with tokens. It connects on first use, and again whenever it must; the caller closes it.
//
// It speaks plaintext unless given WithTLS. Options override the defaults.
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
		// gRPC's own backoff grows to two minutes, which a restarted worker would spend unwatched.
		grpc.WithConnectParams(grpc.ConnectParams{
			Backoff: backoff.Config{
				BaseDelay: 100 * time.Millisecond, Multiplier: 1.6, Jitter: 0.2, MaxDelay: time.Second,
			},
			MinConnectTimeout: 20 * time.Second,
		}),
		grpc.WithNoProxy(), // As in the Python SDK: $HTTPS_PROXY is meant for the web, not for tokens.
	}
	// With passthrough every attempt looks the name up anew, so a worker that has moved is found at once.
	return grpc.NewClient("passthrough:///"+address, append(defaults, options...)...)
}

// WithTLS is an option of Dial that trusts the PEM certificates in caFile, or the system's authorities
// if caFile is empty.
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
