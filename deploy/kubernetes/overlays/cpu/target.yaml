- op: replace
  path: /spec/template/spec/containers/0/resources/requests/cpu
  value: "4"
