// Checks dashboard files against Grafana's schema, as its foundation SDK has it: no unknown or missing field.
package main

import (
	"encoding/json"
	"log"
	"os"

	"github.com/grafana/grafana-foundation-sdk/go/cog/plugins"
	"github.com/grafana/grafana-foundation-sdk/go/dashboard"
)

// The SDK reports success as an empty list of errors.
func check(file string, err error) {
	if err != nil && err.Error() != "" {
		log.Fatalf("%s: %v", file, err)
	}
}

func main() {
	plugins.RegisterDefaultPlugins()
	for _, file := range os.Args[1:] {
		text, err := os.ReadFile(file)
		check(file, err)
		check(file, new(dashboard.Dashboard).UnmarshalJSONStrict(text))
		var board dashboard.Dashboard
		check(file, json.Unmarshal(text, &board))
		check(file, board.Validate())
	}
}
