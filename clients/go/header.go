package tailrace

import (
	"crypto/hmac"
	"crypto/rand"
	"crypto/sha256"
	"fmt"
	"strings"
	"time"
)

// Token returns an authorization header that grants the key's scopes until expiry, on any worker
// with the key. Admin methods take no token.
func (k *Key) Token(expiry time.Time) string {
	return k.header(fmt.Sprintf("tr1.token.%s.%s.%d", k.id, join(k.scopes, "+"), expiry.Unix()))
}

// A Call is what a signed call covers.
type Call struct {
	InstanceID string // From GetWorkerInfo.
	Method     string // Such as "/tailrace.v1.Control/Shutdown".
	Body       []byte // The request message, exactly as it will be sent.
}

// Sign returns an authorization header that is good for that call, once, within a minute.
func (k *Key) Sign(call Call) string {
	nonce := make([]byte, 16)
	rand.Read(nonce) // Documented never to fail.
	return k.signAt(call, time.Now(), nonce)
}

func (k *Key) signAt(call Call, now time.Time, nonce []byte) string {
	claims := fmt.Sprintf("tr1.call.%s.%s.%d.%x", k.id, join(k.scopes, "+"), now.Unix(), nonce)
	return k.header(claims, call.InstanceID, call.Method, fmt.Sprintf("%x", sha256.Sum256(call.Body)))
}

func (k *Key) header(claims string, covered ...string) string {
	mac := hmac.New(sha256.New, k.signingKey())
	mac.Write([]byte(strings.Join(append([]string{claims}, covered...), "\n")))
	return fmt.Sprintf("Bearer %s.%x", claims, mac.Sum(nil))
}
