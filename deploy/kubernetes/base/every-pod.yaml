apiVersion: apps/v1
kind: Deployment
metadata:
  name: every-pod
spec:
  template:
    spec:
      # Above --drain-timeout, which is 25, and the gateway's preStop together.
      terminationGracePeriodSeconds: 45
      # As PID 1, a service that is still loading would never see SIGTERM.
      shareProcessNamespace: true
      # Service links would add DRAFTWIRE_* variables, the prefix that sets our flags.
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: draftwire
          envFrom:
            - configMapRef: {name: draftwire}
          # gRPC health also fails while loading, draining or without a target, which no restart helps.
          livenessProbe:
            tcpSocket: {port: grpc}
            timeoutSeconds: 5
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: tmp, emptyDir: {}}
