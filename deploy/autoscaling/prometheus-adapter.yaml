# Values for the Prometheus Adapter's chart, which give hpa.yaml its metric.
rules:
  external:
    - seriesQuery: tailwise_backends_needed
      # The gateway may be in another namespace than the engines.
      resources: {namespaced: false}
      # Each replica of the gateway reports the whole fleet's need, and the HPA would add them up.
      metricsQuery: max by (model) (<<.Series>>{<<.LabelMatchers>>})
