// Checks dashboard files against Grafana's schema, as its foundation SDK has it: no unknown or missing field.
package main

import (
	"log"
	"os"

	"github.com/grafana/grafana-foundation-sdk/go/cog/plugins"
	"github.com/grafana/grafana-foundation-sdk/go/dashboard"
)

func main() {
	plugins.RegisterDefaultPlugins()
	for _, file := range os.Args[1:] {
		var board dashboard.Dashboard
		text, err := os.ReadFile(file)
		if err == nil {
			err = board.UnmarshalJSONStrict(text)
		}
		if err == nil {
			err = board.Validate()
		}
		if err != nil {
			log.Fatalf("%s: %v", file, err)
		}
	}
}
