# This is a connector template for Fides. docs/fides.md says how to install it.
#
# An erasure takes three steps: `opening` files the request, `waiting` polls it, and `confirming` fails unless it is
# complete. The last step is needed because Fides counts a poll that fails as a poll that has finished.
saas_config:
  fides_key: <instance_fides_key>
  name: splitaudit
  type: splitaudit
  description: Erases a person's data from the models of a splitaudit site.
  version: 1.0.0

  connector_params:
    - name: domain
      label: Host name
      description: The host name of the splitaudit service, such as erasure.example.org.
    - name: token
      label: Token
      description: An officer's token, from `splitaudit token add`.
      sensitive: true
    - name: delete_originals
      label: Delete originals
      description: Whether the edges also delete the person's files.
      options: ["false", "true"]
      default_value: "false"

  client_config:
    protocol: https
    host: <domain>
    authentication:
      strategy: bearer
      configuration:
        token: <token>

  test_request:
    method: GET
    path: /v1/status

  endpoints:
    - name: opening
      requests:
        # This sends nothing. It only makes the row that the filter below tests.
        read:
          output: '{"subject": "<subject?>"}'
          # Fides leaves a step out of its plan if it takes none of a request's identities. A request without an id must
          # fail rather than be passed over, so every step takes all the built-in kinds, though only the first is sent.
          param_values: &identities
            - &subject {name: subject, identity: external_id}
            - {name: email, identity: email}
            - {name: phone_number, identity: phone_number}
            - {name: ga_client_id, identity: ga_client_id}
            - {name: ljt_readerID, identity: ljt_readerID}
            - {name: fides_user_device_id, identity: fides_user_device_id}
        delete:
          method: POST
          path: /v1/erasures
          # Fides pastes an id into JSON without escaping it, so CORP\tom would name somebody else. An id is therefore
          # sent only if it is the same after being read as JSON. If it is not, the next step finds no request, and fails.
          postprocessors:
            - strategy: filter
              configuration:
                field: subject
                value: {identity: external_id}
          # Fides has only a timestamp, so the date is its first ten characters. The subject comes last, so that nothing
          # in it is taken for a placeholder.
          body: "{
            \"name\": \"fides-<privacy_request_id>\",
            \"reference\": \"<privacy_request_id>\",
            \"received\": \"\
              <privacy_request.requested_at.0><privacy_request.requested_at.1>\
              <privacy_request.requested_at.2><privacy_request.requested_at.3>-\
              <privacy_request.requested_at.5><privacy_request.requested_at.6>-\
              <privacy_request.requested_at.8><privacy_request.requested_at.9>\",
            \"delete_originals\": <delete_originals>,
            \"subject\": \"<subject>\"
            }"
          param_values:
            - *subject
            - {name: delete_originals, connector_param: delete_originals}

    - name: waiting
      erase_after: [<instance_fides_key>.opening]
      requests:
        delete:
          method: GET
          path: /v1/erasures/fides-<privacy_request_id>
          param_values: *identities
          correlation_id_path: name
          async_config: &until_complete
            strategy: polling
            configuration:
              status_request:
                method: GET
                path: /v1/erasures/fides-<privacy_request_id>
                status_path: complete
                status_completed_value: true

    - name: confirming
      erase_after: [<instance_fides_key>.waiting]
      requests:
        delete:
          method: GET
          path: /v1/erasures/fides-<privacy_request_id>
          param_values: *identities
          # Fides fails a step whose correlation id is false, which is its only way to fail on the content of an answer.
          correlation_id_path: complete
          async_config: *until_complete
