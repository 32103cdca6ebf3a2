package tailrace

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
)

func failsWith(t *testing.T, err error, words string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), words) {
		t.Errorf("got the error %v, want one with %q", err, words)
	}
}

func writeFile(t *testing.T, path, text string) string {
	t.Helper()
	if err := errors.Join(os.MkdirAll(filepath.Dir(path), 0o700), os.WriteFile(path, []byte(text), 0o600)); err != nil {
		t.Fatal(err)
	}
	return path
}

func TestBadKeysAreRefusedWithoutBeingQuoted(t *testing.T) {
	secret := strings.Repeat("5a", 32)
	start := "tailrace-key-v1:0123456789abcdef:"
	for line, words := range map[string]string{
		"":                                   "expected one line",
		secret:                               "expected one line",
		start + "stats:" + secret[2:]:        "expected one line",
		start + "stats:" + secret + "\nmore": "expected one line",
		"tailrace-key-v2:" + secret:          "version 2 needs a newer",
		start + "root:" + secret:             "does not match its id",
		start + "events+stats:" + secret:     "does not match its scopes",
		start + "stats+events:" + secret + secret: "not a sorted set",
		start + "stats+stats:" + secret + secret:  "not a sorted set",
		start + "metrics:" + secret:               "not a sorted set",
	} {
		_, err := ParseKey(line)
		failsWith(t, err, words)
		equal(t, strings.Contains(fmt.Sprint(err), "5a5a"), false)
	}
}

func TestNarrowing(t *testing.T) {
	_, root := readVectors(t)
	key := must(root.Narrow(Stats, Events, Stats))
	equal(t, join(key.Scopes(), "+"), "events+stats")
	_, err := key.Narrow(Admin)
	failsWith(t, err, "lacks the admin scope; it has events, stats")
	_, err = key.Narrow()
	failsWith(t, err, "at least one scope")
}

func TestAPrintedKeyShowsNoSecret(t *testing.T) {
	v, root := readVectors(t)
	key := must(root.Narrow(Stats))
	for _, verb := range []string{"%v", "%+v", "%#v", "%s", "%x"} {
		equal(t, fmt.Sprintf(verb, key), "key "+v.KeyID+" (stats)")
		equal(t, fmt.Sprintf(verb, *key), "key "+v.KeyID+" (stats)")
	}
}

func TestKeyFilesAreLookedUpInOrderAndNeverMade(t *testing.T) {
	home := t.TempDir()
	t.Setenv("HOME", home)
	t.Setenv("XDG_CONFIG_HOME", "")
	t.Setenv("TAILRACE_KEY_FILE", "")
	_, err := LoadKey("")
	equal(t, errors.Is(err, os.ErrNotExist), true)
	equal(t, len(must(os.ReadDir(home))), 0)

	place := func(path string, scope Scope) string {
		line := fmt.Sprintf("tailrace-key-v1:0123456789abcdef:%s:%064d\n", scope, 0)
		return writeFile(t, filepath.Join(home, path), line)
	}
	place(".config/tailrace/key", Admin)
	equal(t, must(LoadKey("")).scopes[0], Admin)
	place("config/tailrace/key", Events)
	t.Setenv("XDG_CONFIG_HOME", filepath.Join(home, "config"))
	equal(t, must(LoadKey("")).scopes[0], Events)
	t.Setenv("TAILRACE_KEY_FILE", place("variable", Generate))
	equal(t, must(LoadKey("")).scopes[0], Generate)
	place("named", Stats)
	equal(t, must(LoadKey("~/named")).scopes[0], Stats)
	_, err = LoadKey("~/missing")
	failsWith(t, err, filepath.Join(home, "missing"))
}

func TestKeyFilesFromOtherEditors(t *testing.T) {
	v, _ := readVectors(t)
	line := " " + v.RootKey + "\r\n"
	wide := strings.Join(strings.Split(line, ""), "\x00")
	for _, text := range []string{"\ufeff" + line, "\xff\xfe" + wide + "\x00", "\xfe\xff\x00" + wide} {
		equal(t, must(LoadKey(writeFile(t, filepath.Join(t.TempDir(), "key"), text))).ID(), v.KeyID)
	}
}
