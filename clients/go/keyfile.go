package tailrace

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"unicode/utf16"
)

// LoadKey reads the key in path. With an empty path it reads $TAILRACE_KEY_FILE, or else tailrace/key
// under $XDG_CONFIG_HOME or ~/.config. It never creates a key: no worker would know it.
func LoadKey(path string) (*Key, error) {
	config := cmp.Or(os.Getenv("XDG_CONFIG_HOME"), "~/.config")
	path = cmp.Or(path, os.Getenv("TAILRACE_KEY_FILE"), filepath.Join(config, "tailrace", "key"))
	data, err := readKeyFile(path)
	if err != nil {
		return nil, fmt.Errorf("cannot read key file: %w", err)
	}
	key, err := ParseKey(decodeText(data))
	if err != nil {
		return nil, fmt.Errorf("key file %s: %w", path, err)
	}
	return key, nil
}

// readKeyFile expands a leading ~/ and reads at most 4096 bytes. That is far more than any key needs, and
// the limit matters because a wrong path may name an endless file such as /dev/zero.
func readKeyFile(path string) ([]byte, error) {
	if rest, ok := strings.CutPrefix(path, "~/"); ok {
		home, err := os.UserHomeDir()
		if err != nil {
			return nil, fmt.Errorf("%s: %w", path, err)
		}
		path = filepath.Join(home, rest)
	}
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	return io.ReadAll(io.LimitReader(file, 4096))
}

// decodeText decodes UTF-8, or UTF-16 after a byte-order mark, and drops the mark. PowerShell's `>` writes
// UTF-16, and Notepad puts a mark before UTF-8.
func decodeText(data []byte) string {
	var order binary.ByteOrder
	switch {
	case bytes.HasPrefix(data, []byte{0xff, 0xfe}):
		order = binary.LittleEndian
	case bytes.HasPrefix(data, []byte{0xfe, 0xff}):
		order = binary.BigEndian
	default:
		return strings.TrimPrefix(string(data), "\ufeff")
	}
	var units []uint16
	for rest := data[2:]; len(rest) >= 2; rest = rest[2:] {
		units = append(units, order.Uint16(rest))
	}
	return string(utf16.Decode(units))
}
