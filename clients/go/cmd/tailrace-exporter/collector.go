package main

import (
	"slices"
	"sync"

	"github.com/prometheus/client_golang/prometheus"

	pb "example.com/tailrace/tailracev1"
)

// A collector turns pages of stats into metrics.
//
// Every counter and histogram is the sum of the last totals seen from earlier instances of the worker and
// the current instance's total. So lost stats records change nothing, and a worker's restart never lowers a
// count. Prometheus's own detection of counter resets is not enough: it misses a restart if the new
// instance passes the old one's count between two scrapes.
type collector struct {
	mutex    sync.Mutex
	up       bool   // Whether the stats stream is open.
	instance string // The worker's instance id; empty until the first page.
	restarts int
	newest   record // The current instance's newest stats record; nil before its first step.
	earlier  counts // The sum over all earlier instances.
	current  counts // What is exported: earlier, plus the current instance's totals.
}

func (c *collector) update(page *pb.WatchStatsResponse) {
	c.mutex.Lock()
	defer c.mutex.Unlock()
	if instance := page.GetCursor().GetInstanceId(); instance != c.instance {
		if c.instance != "" {
			c.restarts++
		}
		c.instance, c.earlier, c.newest = instance, c.current, nil
	}
	if records := page.GetStats(); len(records) > 0 {
		c.newest = records[len(records)-1]
	}
	c.current = c.earlier.plus(page.GetTotals(), c.newest)
	c.up = true
}

func (c *collector) disconnect() {
	c.mutex.Lock()
	defer c.mutex.Unlock()
	c.up = false
}

// Describe sends nothing, which makes this what Prometheus calls an unchecked collector. The set of metrics
// varies from one scrape to the next.
func (c *collector) Describe(chan<- *prometheus.Desc) {}

// Collect leaves out the metrics whose values are unknown. A zero in place of an unknown count would make
// the first real value look like a burst, and a dead worker's last gauges would look like load.
func (c *collector) Collect(out chan<- prometheus.Metric) {
	c.mutex.Lock()
	defer c.mutex.Unlock()
	out <- prometheus.MustNewConstMetric(restartsDesc, prometheus.CounterValue, float64(c.restarts))
	c.current.collect(out)
	if !c.up {
		out <- prometheus.MustNewConstMetric(upDesc, prometheus.GaugeValue, 0)
		return
	}
	out <- prometheus.MustNewConstMetric(upDesc, prometheus.GaugeValue, 1)
	out <- prometheus.MustNewConstMetric(infoDesc, prometheus.GaugeValue, 1, c.instance)
	if c.newest != nil {
		for desc, read := range gauges {
			out <- prometheus.MustNewConstMetric(desc, prometheus.GaugeValue, read(c.newest))
		}
	}
}

// counts holds the value of each counter and histogram. It is never changed once built.
type counts struct {
	counters   map[*prometheus.Desc]uint64
	finished   map[string]uint64
	histograms map[*prometheus.Desc]*pb.Histogram
}

// plus returns c with one worker instance's totals added. Some counters come from its newest record.
func (c counts) plus(t totals, newest record) counts {
	sum := counts{
		counters:   map[*prometheus.Desc]uint64{},
		finished:   map[string]uint64{},
		histograms: map[*prometheus.Desc]*pb.Histogram{},
	}
	for desc, read := range counters {
		sum.counters[desc] = c.counters[desc] + read(t, newest)
	}
	for _, finished := range []map[string]uint64{c.finished, t.GetFinished()} {
		for reason, count := range finished {
			sum.finished[reason] += count
		}
	}
	for desc, read := range histograms {
		// Skip a histogram that is missing or malformed.
		if later := read(t); len(later.GetCounts()) == len(later.GetBounds())+1 {
			sum.histograms[desc] = addHistograms(c.histograms[desc], later)
		}
	}
	return sum
}

func (c counts) collect(out chan<- prometheus.Metric) {
	for desc, count := range c.counters {
		out <- prometheus.MustNewConstMetric(desc, prometheus.CounterValue, float64(count))
	}
	for reason, count := range c.finished {
		out <- prometheus.MustNewConstMetric(finishedDesc, prometheus.CounterValue, float64(count), reason)
	}
	for desc, histogram := range c.histograms {
		// The worker counts each bucket separately, and Prometheus wants cumulative buckets.
		buckets, cumulative := map[float64]uint64{}, uint64(0)
		for i, count := range histogram.Counts {
			cumulative += count
			if i < len(histogram.Bounds) {
				buckets[histogram.Bounds[i]] = cumulative
			}
		}
		out <- prometheus.MustNewConstHistogram(desc, cumulative, histogram.Sum, buckets)
	}
}

// addHistograms returns the sum of two histograms. If an upgrade of the worker has changed the bucket
// bounds, the earlier counts cannot be converted, so it returns only the later histogram.
func addHistograms(earlier, later *pb.Histogram) *pb.Histogram {
	if earlier == nil || !slices.Equal(earlier.Bounds, later.Bounds) {
		return later
	}
	sum := &pb.Histogram{Bounds: later.Bounds, Counts: slices.Clone(later.Counts), Sum: earlier.Sum + later.Sum}
	for i, count := range earlier.Counts {
		sum.Counts[i] += count
	}
	return sum
}
