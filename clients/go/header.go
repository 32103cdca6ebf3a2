package tailrace

import (
	"crypto/hmac"
	"crypto/rand"
	"crypto/sha256"
	"fmt"
	"strings"
	"time"
)

// Token returns the value of an authorization header that grants the key's scopes until expiry, on any
// worker with the key. A token cannot call an admin method: use Sign for those.
func (k *Key) Token(expiry time.Time) string {
	return k.header(fmt.Sprintf("tr1.token.%s.%s.%d", k.id, join(k.scopes, "+"), expiry.Unix()))
}

// A Call describes the one RPC that a signature is valid for.
type Call struct {
	InstanceID string // The worker's instance id, from GetWorkerInfo.
	Method     string // The method's full path, such as "/tailrace.v1.Control/Shutdown".
	Body       []byte // The encoded request message, exactly as it will be sent.
}

// Sign returns the value of an authorization header for a signed call. The worker accepts it only for that
// call, only once, and only within a minute.
func (k *Key) Sign(call Call) string {
	nonce := make([]byte, 16)
	rand.Read(nonce) // Documented never to fail.
	return k.signAt(call, time.Now(), nonce)
}

func (k *Key) signAt(call Call, now time.Time, nonce []byte) string {
	claims := fmt.Sprintf("tr1.call.%s.%s.%d.%x", k.id, join(k.scopes, "+"), now.Unix(), nonce)
	return k.header(claims, call.InstanceID, call.Method, fmt.Sprintf("%x", sha256.Sum256(call.Body)))
}

// header returns "Bearer CLAIMS.MAC". The MAC covers claims and alsoSigned, though only claims is sent.
func (k *Key) header(claims string, alsoSigned ...string) string {
	mac := hmac.New(sha256.New, k.signingKey())
	mac.Write([]byte(strings.Join(append([]string{claims}, alsoSigned...), "\n")))
	return fmt.Sprintf("Bearer %s.%x", claims, mac.Sum(nil))
}
